"""Random casts and arithmetic, on scalars, on whole tensors and inside generics."""

from drafts import BUILTIN, FORMATS, USER_FORMATS, Size, actual, joined, types, width

ROUNDINGS = ["to_nearest_even", "downward", "upward", "toward_zero", "to_nearest_away"]
PREDICATES = ["oeq", "ogt", "oge", "olt", "ole", "one", "ord", "ueq", "ugt", "ule", "une", "uno"]
SMOOTH_MATH = ["exp", "tanh", "erf", "exp2", "atan", "expm1"]


def is_float(value):
    return value.element in BUILTIN


def computes(value):
    return value.element not in USER_FORMATS


def apply(draft, op, *operands, exact=True):
    result = draft.like(operands[0], exact=exact and all(value.exact for value in operands))
    return draft.define(result, f"{op} {joined(operands)} : {{}}")


def _arith_cast(draft, source, element):
    """The arith op that does a cast, if there is one whose every result is defined."""
    if source in USER_FORMATS or element in USER_FORMATS:
        return None
    if source not in FORMATS and element not in FORMATS:
        return "trunci" if width(element) < width(source) else draft.choose("extsi", "extui")
    if source not in FORMATS:
        return draft.choose("sitofp", "uitofp")
    if element not in FORMATS or width(source) == width(element):
        return None
    return "extf" if width(element) > width(source) else "truncf"


def cast(draft, value, element, plain=False):
    """A scalar, vector or tensor as another element type; if not `plain`, in any mode."""
    if value.element == element:
        return value
    result, op = draft.like(value, element=element), _arith_cast(draft, value.element, element)
    floats = [each in FORMATS for each in (value.element, element)]
    if op and (plain or not any(floats) or draft.chance(0.7)):
        mode = (
            draft.choose(*ROUNDINGS) if op == "truncf" and not plain and draft.chance(0.3) else ""
        )
        return draft.define(result, f"arith.{op} {value} {mode} : {value.type} to {{}}")
    operands, options = [value], []
    if not all(floats) and draft.chance(0.3):
        options.append("unsigned")
    if not plain and element != "f64":
        if all(floats) and value.kind == "tensor" and value.exact and draft.chance(0.15):
            operands.append(draft.matching(value.shape, "i32", lambda v: v.exact))
            options.append('rounding = "stochastic"')
        elif draft.chance(0.5):
            options.append(f'rounding = "{draft.choose(*ROUNDINGS)}"')
        if floats[1] and draft.chance(0.5):
            options.append(f'overflow = "{draft.choose("saturate", "saturate_inf")}"')
        if floats[1] and draft.chance(0.15):
            options.append("limit = 2.5")
    attributes = f"{{{joined(options)}}} " if options else ""
    text = f'"narrow.convert"({joined(operands)}) {attributes}: ({types(operands)}) -> {{}}'
    return draft.define(result, text)


def _select(draft, a, b):
    test = f"cmpf {draft.choose(*PREDICATES)}"
    if not is_float(a):
        test = f"cmpi {draft.choose('eq', 'ne', 'slt', 'uge', 'sgt')}"
    chosen = draft.define(draft.like(a, element="i1"), f"arith.{test}, {a}, {b} : {a.type}")
    if a.kind == "scalar" and draft.chance(0.3):
        arms = [f"{{ scf.yield {each} : {a.type} }}" for each in (a, b)]
        return draft.scalar(a.element, f"scf.if {chosen} -> {{}} {' else '.join(arms)}")
    return draft.define(draft.like(a), f"arith.select {chosen}, {b}, {a} : {chosen.type}, {{}}")


def arithmetic(draft, a, b, exact):
    """One op on values of one type. Sharp ones are for `exact` operands only."""
    if exact and draft.chance(0.12):
        return _select(draft, a, b)
    if not is_float(a):
        ops = ["addi", "subi", "muli", "andi", "xori", "maxsi", "minui"]
        return apply(draft, f"arith.{draft.choose(*ops)}", a, b)
    if draft.chance(0.2):
        ops = ["arith.negf", "math.absf", "math.floor", "math.roundeven", "math.sqrt"]
        return apply(draft, draft.choose(*ops[: 5 if exact else 1]), a)
    if exact and draft.chance(0.06):
        return apply(draft, "math.fma", a, b, a)
    ops = ["addf", "addf", "subf", "mulf", "mulf", "maximumf", "minimumf", *["divf"] * exact]
    return apply(draft, f"arith.{draft.choose(*ops)}", a, b)


def cast_target(draft, value):
    element = draft.element()
    return element if value.exact or element in FORMATS else "bf16"


def tensor_cast(draft):
    value = draft.source()
    draft.keep(cast(draft, value, cast_target(draft, value)))


def tensor_arithmetic(draft):
    a = draft.source(computes)
    b = draft.matching(a.shape, a.element)
    draft.keep(arithmetic(draft, *draft.shuffled([a, b]), a.exact and b.exact))


def tensor_math(draft):
    op = f"math.{draft.choose(*SMOOTH_MATH)}"
    draft.keep(apply(draft, op, draft.source(is_float), exact=False))


def ocp_bridge(draft):
    twins = {"f8E4M3FN": "f8E4M3FNUZ", "f8E5M2": "f8E5M2FNUZ"}
    value = cast(draft, draft.source(), draft.choose(*twins))
    scale = draft.matching(value.shape[:1], "f32")
    results = [draft.like(value, element=twins[value.element]), draft.like(scale)]
    draft.write(
        f'{joined(results)} = "narrow.ocp_to_fnuz"({value}, {scale}) '
        f": ({types([value, scale])}) -> ({types(results)})"
    )
    draft.keep(*results[::-1])


def destination(draft, shape, element, inputs):
    """An output that holds defined values, and that shares no memory with `inputs`."""
    if draft.chance(0.5) and element not in USER_FORMATS:
        start = draft.constant(element, 0) if draft.chance(0.7) else draft.uniform(element)
        return draft.named("fill", [start], draft.blank(shape, element))
    busy = {value.buffer for value in inputs if value.kind == "memref"}
    return draft.matching(shape, element, lambda value: value.buffer not in busy)


def operand_over(draft, sizes, loops, element):
    """A value, in scope if one fits, that `loops` index."""
    shape = [sizes[loop] for loop in loops]
    value = draft.pick(lambda v: actual(v.shape) == actual(shape))
    return value if value and draft.chance(0.7) else draft.argument(shape, element)


def _broadcasts(shape, sizes):
    pairs = zip(actual(shape), actual(sizes))
    return len(shape) == len(sizes) and all(size in (1, wanted) for size, wanted in pairs)


def _side_input(draft, sizes):
    """An input and its map: whole, transposed, broadcast, a scalar, or irregular."""
    loops = list(range(len(sizes)))
    if draft.chance(0.1):
        return draft.uniform(draft.float_element()), []
    if loops and 0 not in actual(sizes) and draft.chance(0.12):
        loop = draft.choose(*loops)
        size = sizes[loop].actual
        expression, reach = draft.choose(
            (f"d{loop} floordiv 2", size // 2 + 1),
            (f"d{loop} * 2 + 1", size * 2 + 1),
            (f"d{loop} mod 3", 3),
            (f"{size} - d{loop}", size + 1),
            (f"d{loop} + d0", size + sizes[0].actual + 1),
        )
        return draft.argument([draft.sized(reach)], draft.float_element()), [expression]
    if draft.chance(0.3) and (value := draft.pick(lambda v: _broadcasts(v.shape, sizes))):
        return value, [loop if size.actual != 1 else "0" for loop, size in enumerate(value.shape)]
    if draft.chance(0.5):
        loops = [loop for loop in draft.shuffled(loops) if draft.chance(0.6)]
    if draft.chance(0.1):
        shape = [Size(1), *(sizes[loop] for loop in loops)]
        return draft.argument(shape, draft.element()), ["0", *loops]
    return operand_over(draft, sizes, loops, draft.element()), loops


def loop_index(draft, loop, element):
    position = draft.scalar("index", f"linalg.index {loop} : index")
    return cast(draft, draft.scalar("i32", f"arith.index_cast {position} : index to i32"), element)


def elementwise_generic(draft):
    first = draft.source()
    loops = list(range(first.rank))
    order = draft.shuffled(loops) if draft.chance(0.25) else loops
    sizes = [first.shape[order.index(loop)] for loop in loops]
    inputs = [(first, order), *(_side_input(draft, sizes) for _ in range(draft.choose(0, 1, 1, 2)))]
    inputs, maps = map(list, zip(*draft.shuffled(inputs)))
    reads_output, outputs = draft.chance(0.2), []
    for _ in range(draft.choose(1, 1, 1, 1, 2)):
        maps.append(draft.shuffled(loops) if draft.chance(0.15) else loops)
        shape, element = [sizes[loop] for loop in maps[-1]], draft.element()
        if element not in FORMATS and not all(value.exact for value in inputs):
            element = "f32"
        if reads_output or draft.chance(0.15):
            outputs.append(destination(draft, shape, element, inputs + outputs))
        else:
            outputs.append(draft.blank(shape, element))
    if draft.kind == "memref" and inputs == [first] and draft.chance(0.3):
        outputs, maps = [first], [order, order]
    exact = all(value.exact for value in inputs + outputs)
    working = first.element if is_float(first) and draft.chance(0.6) else draft.float_element()
    captured = [draft.uniform(working)] if draft.chance(0.3) else []

    def body(*elements):
        read = elements if reads_output else elements[: len(inputs)]
        terms = [cast(draft, each, working) for each in read] + captured
        if loops and draft.chance(0.15):
            terms.append(loop_index(draft, draft.choose(*loops), working))
        for term in terms[1:] + [draft.choose(*terms)] * draft.choose(0, 0, 1):
            terms.append(arithmetic(draft, terms[-1] if len(terms) > 2 else terms[0], term, exact))
        return [cast(draft, t, out.element) for t, out in zip(terms[::-1] * 2, outputs)]

    draft.keep(*draft.generic(inputs, outputs, maps, [False] * len(loops), body))


def named_elementwise(draft):
    a = draft.source(is_float)
    b, output = draft.matching(a.shape, a.element), draft.blank(a.shape, a.element)
    op, inputs, after = draft.choose(
        *((name, [a, b], "") for name in ("add", "sub", "mul", "max", "min")),
        *((name, [a], "") for name in ("negf", "copy")),
        ("elementwise kind=#linalg.elementwise_kind<mul>", [a, b], ""),
        ("map { arith.addf }", [a, b], " "),
    )
    draft.keep(draft.named(op, inputs, output, arrow=not after))


def converting_copy(draft):
    value, element = draft.source(is_float), draft.float_element()
    element = element if width(element) != width(value.element) else value.element
    draft.keep(draft.named("copy", [value], draft.blank(value.shape, element)))
