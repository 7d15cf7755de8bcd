"""`estimate`: how long a launch would take on a GPU.

A few blocks are walked through the instructions that steer them (`steering`, `outline`, `walk`), which gives each
warp's path, whom it waits for (`signals`) and what it asks of memory (`requests`, `traffic`, `atomics`). Each
basic block becomes segments of machine code (`machine`, `load_order`, `segments`), and one multiprocessor is simulated
running those (`simulation`, `rounds`).
"""
