"""What a recipe can tell of its teacher from the flags alone."""

from chunk_trl.errors import InputError
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.source import Source
from chunk_trl.trainers.rl.teacher import FLAG, NO_TEACHER, find_teachers


def require_teacher(flags: Flags) -> None:
    """It must be another model, unless the student is quantized and learns from its own floats."""
    if not (teachers := find_teachers(flags.training).values()):
        raise InputError(NO_TEACHER)
    student, is_quantized = Source(flags).named, flags.model.load_in_4bit or flags.model.load_in_8bit
    if all(teacher.base.folder.samefile(student.folder) for teacher in teachers) and not is_quantized:
        raise InputError(f"{FLAG} {student.name} is the student itself, which leaves nothing to learn. Name another.")
