//! Every operation on every datatype, against fi_atomic(3) worked out on exact small numbers.

use atomics::Datatype::{self, *};
use atomics::Op::{self, *};
use atomics::{Form, apply, is_valid};
use platform::Shared;

/// Memory that is never freed.
fn leak(bytes: Vec<u8>) -> Shared {
    let bytes = bytes.leak();
    // SAFETY: nothing else refers to it, and the tests do not race on it.
    unsafe { Shared::new(bytes.as_mut_ptr(), bytes.len()) }
}

/// A real and an imaginary part.
type Value = (i128, i128);

fn is_complex(datatype: Datatype) -> bool {
    matches!(datatype, ComplexF32 | ComplexF64 | ComplexLongDouble)
}

fn is_unsigned(datatype: Datatype) -> bool {
    matches!(datatype, U8 | U16 | U32 | U64 | U128)
}

/// A small whole number in a binary floating-point format, bit by bit.
fn float(value: i128, exponent: u32, fraction: u32, explicit_one: bool) -> u128 {
    let Some(power) = value.unsigned_abs().checked_ilog2() else { return 0 };
    let width = fraction + u32::from(explicit_one);
    let digits = (value.unsigned_abs() << (fraction - power)) & ((1 << width) - 1);
    let biased = u128::from(power) + (1 << (exponent - 1)) - 1;
    (u128::from(value < 0) << (exponent + width)) | (biased << width) | digits
}

fn encode(datatype: Datatype, (real, imaginary): Value) -> Vec<u8> {
    let bits = |value| match datatype {
        F16 => float(value, 5, 10, false),
        Bf16 => float(value, 8, 7, false),
        F32 | ComplexF32 => float(value, 8, 23, false),
        F64 | ComplexF64 => float(value, 11, 52, false),
        LongDouble | ComplexLongDouble if cfg!(target_arch = "x86_64") => {
            float(value, 15, 63, true)
        }
        LongDouble | ComplexLongDouble => float(value, 15, 112, false),
        _ => value as u128,
    };
    let parts = if is_complex(datatype) { vec![real, imaginary] } else { vec![real] };
    let size = datatype.size() / parts.len();
    parts.iter().flat_map(|&part| bits(part).to_le_bytes().into_iter().take(size)).collect()
}

fn reference(op: Op, unsigned: bool, old: Value, new: Value, other: Value) -> Value {
    let rank = |value: Value| (unsigned && value.0 < 0, value.0);
    let swap_if = |condition| if condition { new } else { old };
    let truth = |condition| (i128::from(condition), 0);
    let (a, b) = (old != (0, 0), new != (0, 0));
    match op {
        Min => swap_if(rank(new) < rank(old)),
        Max => swap_if(rank(new) > rank(old)),
        Sum => (old.0 + new.0, old.1 + new.1),
        Diff => (old.0 - new.0, old.1 - new.1),
        Prod => (old.0 * new.0 - old.1 * new.1, old.0 * new.1 + old.1 * new.0),
        Lor => truth(a || b),
        Land => truth(a && b),
        Lxor => truth(a ^ b),
        Bor => (old.0 | new.0, 0),
        Band => (old.0 & new.0, 0),
        Bxor => (old.0 ^ new.0, 0),
        Read => old,
        Write => new,
        Cswap => swap_if(other == old),
        CswapNe => swap_if(other != old),
        CswapLe => swap_if(rank(other) <= rank(old)),
        CswapLt => swap_if(rank(other) < rank(old)),
        CswapGe => swap_if(rank(other) >= rank(old)),
        CswapGt => swap_if(rank(other) > rank(old)),
        Mswap => ((new.0 & other.0) | (old.0 & !other.0), 0),
    }
}

fn check(op: Op, datatype: Datatype, misalignment: usize) {
    let mut values = vec![(0, 0), (1, 0), (-3, 0), (6, 0), (15, 0)];
    if is_complex(datatype) {
        values.extend([(0, 2), (6, -5)]);
    }
    if op == Prod {
        // The reference has no negative zero.
        values
            .retain(|value| value.0 != 0 && (value.1 != 0 || value.0 > 0 || !is_complex(datatype)));
    }
    let (mut before, mut operand, mut compare, mut after) = (vec![], vec![], vec![], vec![]);
    let count = values.len();
    for case in 0..count.pow(3) {
        let [old, new, other] = [0, 1, 2].map(|digit| values[case / count.pow(digit) % count]);
        before.extend(encode(datatype, old));
        operand.extend(encode(datatype, new));
        compare.extend(encode(datatype, other));
        after.extend(encode(datatype, reference(op, is_unsigned(datatype), old, new, other)));
    }
    let memory = leak(vec![0xee; before.len() + 128]);
    let start = 32 + memory.as_ptr().align_offset(32) + misalignment;
    let target = memory.part(start, before.len());
    target.destination().fill(&before);
    let compare = if is_valid(Form::Compare, op, datatype) { &compare[..] } else { &[] };
    apply(op, datatype, target, &operand, compare);
    assert!(target.source().bytes() == after, "{op:?} on {datatype:?} at offset {misalignment}");
    let memory = memory.source();
    let mut around = memory.bytes()[..start].iter().chain(&memory.bytes()[start + after.len()..]);
    assert!(around.all(|&byte| byte == 0xee));
}

fn valid_pairs(form: Form) -> Vec<(Op, Datatype)> {
    let pairs = Op::ALL.iter().flat_map(|&op| Datatype::ALL.iter().map(move |&kind| (op, kind)));
    pairs.filter(|&(op, datatype)| is_valid(form, op, datatype)).collect()
}

#[test]
fn every_valid_pair_matches_the_man_page_at_any_alignment() {
    for (op, datatype) in [Form::Fetch, Form::Compare].into_iter().flat_map(valid_pairs) {
        [0, 1, 8].into_iter().for_each(|misalignment| check(op, datatype, misalignment));
    }
}

#[test]
fn bits_need_integers_and_order_needs_reals() {
    let (integers, ordered, all) = (10, 15, 18);
    assert_eq!(valid_pairs(Form::Base).len(), 3 * integers + 2 * ordered + 7 * all);
    assert_eq!(valid_pairs(Form::Fetch).len(), 3 * integers + 2 * ordered + 8 * all);
    assert_eq!(valid_pairs(Form::Compare).len(), integers + 4 * ordered + 2 * all);
}

#[test]
fn raw_values_are_those_of_libfabric() {
    let datatypes = [7, 8, 13, 14, 17, 18, 256].map(Datatype::from_raw);
    assert_eq!(datatypes[..5], [U64, F32, ComplexLongDouble, I128, Bf16].map(Some));
    assert_eq!(datatypes[5..], [None; 2]);
    let ops = [10, 12, 19, 20].map(Op::from_raw);
    assert_eq!(ops, [Some(Read), Some(Cswap), Some(Diff), None]);
}

#[test]
fn floats_compare_as_numbers() {
    let swapped = |old: f64, other: f64| {
        let target = leak(old.to_ne_bytes().into());
        apply(Cswap, F64, target, &7f64.to_ne_bytes(), &other.to_ne_bytes());
        target.source().bytes() == 7f64.to_ne_bytes()
    };
    assert!(swapped(0.0, -0.0) && !swapped(f64::NAN, f64::NAN));
}

#[test]
fn long_double_keeps_more_digits_than_double() {
    let target = leak(encode(LongDouble, (1 << 60, 0)));
    apply(Sum, LongDouble, target, &encode(LongDouble, (1, 0)), &[]);
    assert_eq!(target.source().bytes(), encode(LongDouble, ((1 << 60) + 1, 0)));
}

#[test]
fn reads_and_failed_comparisons_do_not_write() {
    static READ_ONLY: [u8; 8] = [5, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: the bytes live for ever, and none of these operations places data.
    let target = unsafe { Shared::new(READ_ONLY.as_ptr(), 8) };
    let nine = 9u64.to_le_bytes();
    for op in [Read, Min, Cswap, CswapLt] {
        apply(op, U64, target, &nine, &nine);
    }
    assert_eq!(target.source().bytes(), 5u64.to_le_bytes());
}
