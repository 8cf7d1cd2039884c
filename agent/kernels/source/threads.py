"""Running a program, whose stages' tasks are shared out among the threads that are at hand.

A program is an array of words: the bytes of each thread's scratch memory, the number of stages,
and where each stage's entry lies. An entry has its number of tasks, and then where each task's
instructions begin, and where the last one's end. No task reads what another of its stage writes.
"""

import numpy as np

from glueq.agent.kernels.sizes import INSTRUCTION_WORDS, SCRATCH_SLOT, SLOT_BITS
from glueq.agent.kernels.source.language import (
    Int,
    Words,
    add_shared,
    call,
    cast,
    flush_denormals,
    helper,
    kernel,
    read_shared,
    subroutine,
    swap_shared,
    unrolled,
)

# The words of the board on which the calling thread posts a stage for the others.
_UNCLAIMED, _UNFINISHED, _PROGRAM, _STAGE, _ADDRESSES = range(5)
_FIRST_TASK = 2**32  # _UNCLAIMED has the first task in this unit, plus the number that are left
_POLLS_BEFORE_PAUSING = 200_000  # about 0.1 ms, beyond which the other thread has lost its core
_POLLS_BEFORE_LEAVING = 1_000_000  # waking a thread takes as long as several tasks


@helper
def _argument(i: int, words: Words, addresses: Words, own_scratch: int) -> int:
    slot = words[i] >> SLOT_BITS
    start = addresses[slot] + (own_scratch if slot == SCRATCH_SLOT else 0)
    return start + (words[i] & (1 << SLOT_BITS) - 1)


_arguments = unrolled(INSTRUCTION_WORDS - 1, _argument)


@subroutine
def run_task(program: Words, stage: Int, task: Int, addresses: Words, thread: Int) -> None:
    for at in range(program[stage + 1 + task], program[stage + 2 + task], INSTRUCTION_WORDS):
        call(program[at], _arguments(program + (at + 1), addresses, thread * program[0]))


@helper
def _claim_a_task(board: Words, thread: int) -> bool:
    """The rest of the board stays as it is for as long as a claimed task is unfinished.

    Threads take tasks from opposite ends, so each tends to meet the data that it had before.
    """
    word = read_shared(board + _UNCLAIMED)
    first, left = word // _FIRST_TASK, word % _FIRST_TASK
    task, later = (first + left - 1, 0) if thread % 2 else (first, _FIRST_TASK)
    if left and swap_shared(board + _UNCLAIMED, word, word - 1 + later if left > 1 else 0):
        program, stage = cast(board[_PROGRAM], np.int64), board[_STAGE]
        run_task(program, stage, task, cast(board[_ADDRESSES], np.int64), thread)
        add_shared(board + _UNFINISHED, -1)
    return left > 0


@kernel
def run(program_address: Int, addresses: Int, board_address: Int, pause: Int) -> None:
    """Run a program, alone if there is no board. `pause` is a function that gives up the core."""
    program, board = cast(program_address, np.int64), cast(board_address, np.int64)
    flushed = flush_denormals(True)
    for number in range(program[1]):
        stage = program[2 + number]
        tasks = program[stage]
        if tasks == 1 or not board_address:
            for task in range(tasks):
                run_task(program, stage, task, cast(addresses, np.int64), 0)
            continue
        board[_PROGRAM], board[_STAGE], board[_ADDRESSES] = program_address, stage, addresses
        add_shared(board + _UNFINISHED, tasks)
        add_shared(board + _UNCLAIMED, tasks)
        polls = 0
        while read_shared(board + _UNFINISHED):
            polls = 0 if _claim_a_task(board, 0) else polls + 1
            if polls > _POLLS_BEFORE_PAUSING:
                call(pause, (0,))
    flush_denormals(flushed)


@kernel
def assist(board: Words, thread: Int) -> None:
    """Take tasks from the board, until none has been posted for a while."""
    flushed, polls = flush_denormals(True), 0
    while polls < _POLLS_BEFORE_LEAVING:
        polls = 0 if _claim_a_task(board, thread) else polls + 1
    flush_denormals(flushed)
