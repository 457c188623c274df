"""Make a failing program small, by keeping each simplification after which it fails alike."""

from dataclasses import replace

from tests.fuzz.programs import NAMES, Array, Line, plain_input


def shrink(program, fails):
    """`fails(program)` is false for a program that passes, is not valid, or fails otherwise."""
    tried = {program.script()}
    progress = True
    while progress:
        progress = False
        for simplify in (_fewer_calls, _fewer_outputs, _fewer_ops, _plainer_arrays, _smaller_sizes):
            candidates = simplify(program)
            while candidate := next(candidates, None):
                candidate = _without_dead_lines(candidate)
                if (script := candidate.script()) not in tried:
                    tried.add(script)
                    if fails(candidate):
                        program, progress = candidate, True
                        candidates = simplify(program)
    return program


def _without_dead_lines(program):
    needed, kept = set(), []
    for line in reversed(program.lines):
        if line.name is None or line.name in needed:
            needed.update(NAMES.findall(line.source))
            kept.append(line)
    return replace(program, lines=tuple(reversed(kept)))


def _with(program, place, *lines):
    return replace(program, lines=(*program.lines[:place], *lines, *program.lines[place + 1 :]))


def _computed(program):
    return [(n, t) for n, t in enumerate(program.lines) if t.dims is not None and not t.arguments]


def _fewer_calls(program):
    yield replace(program, has_low_limits=False)
    for call in program.calls:
        yield replace(program, calls=(call,))


def _fewer_outputs(program):
    body = tuple(line for line in program.lines if line.name)
    outputs = [line for line in program.lines if not line.name]
    if len(outputs) > 1:
        for output in outputs:
            yield replace(program, lines=(*body, output))
        for output in outputs:
            yield _with(program, program.lines.index(output))
    for _, line in _computed(program):
        yield replace(program, lines=(*body, Line(None, f"fd.add_output({line.name})")))


def _fewer_ops(program):
    by_name = {line.name: line for line in program.lines}
    for place, line in reversed(_computed(program)):
        yield _with(program, place, plain_input(line.name, line.dtype, line.dims))
    for place, line in _computed(program):
        for name in NAMES.findall(line.source):
            if by_name[name].dims is not None and len(by_name[name].dims) == len(line.dims):
                lines = (_renamed(other, line.name, name) for other in _with(program, place).lines)
                yield replace(program, lines=tuple(lines))


def _renamed(line, old, new):
    return replace(line, source=NAMES.sub(lambda m: new if m[0] == old else m[0], line.source))


def _plainer_arrays(program):
    for place, line in enumerate(program.lines):
        if line.arguments and line.dims is not None:
            if any(array.options.keys() - {"seed"} for array in line.arguments):
                yield _with(program, place, plain_input(line.name, line.dtype, line.dims))
            for option in ("offset", "steps", "order", "values"):
                arrays = tuple(
                    replace(a, options={k: v for k, v in a.options.items() if k != option})
                    for a in line.arguments
                )
                yield _with(program, place, replace(line, arguments=arrays))


def _smaller_sizes(program):
    """Change a size wherever it occurs, so that the sizes that agreed still do."""

    def resized(argument, old, new):
        if isinstance(argument, Array):
            return replace(argument, shape=tuple(new if n == old else n for n in argument.shape))
        return new if type(argument) is int and argument == old else argument

    if len(program.calls) > 1:
        return
    arrays = [a for a in program.arguments(program.calls[0]) if isinstance(a, Array)]
    for old in sorted({size for array in arrays for size in array.shape}, reverse=True):
        for new in sorted({new for new in (2, 3, 9, 33, old // 2) if 1 < new < old}):
            lines = (
                replace(line, arguments=tuple(resized(a, old, new) for a in line.arguments))
                for line in program.lines
            )
            yield replace(program, lines=tuple(lines))
