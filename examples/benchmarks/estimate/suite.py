"""All the cases, and their times on an H100."""

import json
from pathlib import Path

import kernels
import micro
import other_kernels
import products

import cutlass_numba as cn

GPU = "H100"
GROUPS = {
    "micro": lambda: micro.CASES,
    "kernels": lambda: kernels.CASES,
    "plans": lambda: products.PLANS,
    "lessons": products.lessons,
    "solutions": products.solutions,
    "other kernels": lambda: other_kernels.CASES,
    "other plans": lambda: products.OTHER_PLANS,
    "other lessons": products.other_lessons,
}


def cases_of(*groups):
    return {name: case for group in groups for name, case in GROUPS[group]().items()}


def measured_seconds():
    return json.loads(Path(__file__).with_name("h100.json").read_text())["seconds"]


def estimated_seconds(case):
    arrays = [operand.on_host() for operand in case.operands]
    return cn.emulator.estimate(lambda: case.run(*arrays), gpu=GPU).seconds
