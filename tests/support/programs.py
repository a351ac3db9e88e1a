"""Scripted and exported programs."""

import io


def reloaded(save, load, program):
    file = io.BytesIO()
    save(program, file)
    file.seek(0)
    return load(file)
