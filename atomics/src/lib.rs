//! The arithmetic of remote atomics and reductions, as fi_atomic(3) defines it.
//!
//! Atomicity is the caller's: every origin's operations run at the target under one lock. Integers
//! wrap, and floating-point values compare as numbers, so that -0 equals 0 and NaN equals nothing.

mod long_double;
mod number;
mod store;

use half::{bf16, f16};
use platform::Shared;

use long_double::LongDouble;
use number::{Complex, Number};

/// An enum whose variants are numbered from 0, as libfabric's are.
macro_rules! numbered {
    ($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $variant:ident),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        pub enum $name { $($(#[$note])* $variant),* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            #[inline]
            pub fn from_raw(raw: u32) -> Option<Self> {
                Self::ALL.get(raw as usize).copied()
            }
        }
    };
}

numbered! {
    /// The type of an element. The 8-bit floats are missing: fi_atomic(3) does not say which of
    /// the rival encodings and overflow rules they follow.
    Datatype {
        I8, U8, I16, U16, I32, U32, I64, U64, F32, F64, ComplexF32, ComplexF64,
        LongDouble, ComplexLongDouble, I128, U128, F16, Bf16,
    }
}

numbered! {
    /// What happens to each element.
    Op {
        Min, Max, Sum, Prod, Lor, Land, Bor, Band, Lxor, Bxor, Read, Write,
        Cswap, CswapNe, CswapLe, CswapLt, CswapGe, CswapGt, Mswap, Diff,
    }
}

/// The three families of calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Base,
    /// Returns the old values.
    Fetch,
    /// Takes values to compare with, and returns the old ones.
    Compare,
}

impl Datatype {
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 | Self::ComplexF32 => 8,
            Self::I128 | Self::U128 | Self::ComplexF64 | Self::LongDouble => 16,
            Self::ComplexLongDouble => 32,
        }
    }

    fn is_integer(self) -> bool {
        use Datatype::*;
        matches!(self, I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64 | I128 | U128)
    }

    fn is_ordered(self) -> bool {
        !matches!(self, Self::ComplexF32 | Self::ComplexF64 | Self::ComplexLongDouble)
    }
}

/// Whether calls of this form can do `op` on `datatype`.
pub fn is_valid(form: Form, op: Op, datatype: Datatype) -> bool {
    use Op::*;
    let form_fits = match op {
        Read => form == Form::Fetch,
        Cswap | CswapNe | CswapLe | CswapLt | CswapGe | CswapGt | Mswap => form == Form::Compare,
        _ => form != Form::Compare,
    };
    form_fits
        && match op {
            Bor | Band | Bxor | Mswap => datatype.is_integer(),
            Min | Max | CswapLe | CswapLt | CswapGe | CswapGt => datatype.is_ordered(),
            _ => true,
        }
}

/// Does `op` to each element of `target`, at any alignment.
///
/// `operand` is as long as `target` except for a read, and so is `compare` for the compare form;
/// elements that lack either are left alone. An element that a read or a failed comparison leaves
/// as it was is not written. A pair that [`is_valid`] refuses gives meaningless values.
pub fn apply(op: Op, datatype: Datatype, target: Shared, operand: &[u8], compare: &[u8]) {
    let apply = match datatype {
        Datatype::I8 => apply_to::<i8>,
        Datatype::U8 => apply_to::<u8>,
        Datatype::I16 => apply_to::<i16>,
        Datatype::U16 => apply_to::<u16>,
        Datatype::I32 => apply_to::<i32>,
        Datatype::U32 => apply_to::<u32>,
        Datatype::I64 => apply_to::<i64>,
        Datatype::U64 => apply_to::<u64>,
        Datatype::I128 => apply_to::<i128>,
        Datatype::U128 => apply_to::<u128>,
        Datatype::F16 => apply_to::<f16>,
        Datatype::Bf16 => apply_to::<bf16>,
        Datatype::F32 => apply_to::<f32>,
        Datatype::F64 => apply_to::<f64>,
        Datatype::LongDouble => apply_to::<LongDouble>,
        Datatype::ComplexF32 => apply_to::<Complex<f32>>,
        Datatype::ComplexF64 => apply_to::<Complex<f64>>,
        Datatype::ComplexLongDouble => apply_to::<Complex<LongDouble>>,
    };
    apply(op, target, operand, compare);
}

fn apply_to<T: Number>(op: Op, target: Shared, operand: &[u8], compare: &[u8]) {
    // Each arm gets a loop of its own, so that nothing is decided for each element.
    macro_rules! each {
        (|$old:pat_param, $new:ident| $result:expr) => {
            update(target, operand, operand, |$old: T, $new: T, _| $result)
        };
        (|$old:ident, $new:ident, $other:ident| $result:expr) => {
            update(target, operand, compare, |$old: T, $new: T, $other: T| $result)
        };
    }
    match op {
        Op::Read => {}
        Op::Write => each!(|_, new| Some(new)),
        Op::Min => each!(|old, new| (new < old).then_some(new)),
        Op::Max => each!(|old, new| (new > old).then_some(new)),
        Op::Sum => each!(|old, new| Some(old.plus(new))),
        Op::Diff => each!(|old, new| Some(old.minus(new))),
        Op::Prod => each!(|old, new| Some(old.times(new))),
        Op::Lor => each!(|old, new| Some(T::truth(old.is_true() || new.is_true()))),
        Op::Land => each!(|old, new| Some(T::truth(old.is_true() && new.is_true()))),
        Op::Lxor => each!(|old, new| Some(T::truth(old.is_true() != new.is_true()))),
        Op::Bor => each!(|old, new| Some(bitwise(old, new, |a, b| a | b))),
        Op::Band => each!(|old, new| Some(bitwise(old, new, |a, b| a & b))),
        Op::Bxor => each!(|old, new| Some(bitwise(old, new, |a, b| a ^ b))),
        Op::Cswap => each!(|old, new, other| (other == old).then_some(new)),
        Op::CswapNe => each!(|old, new, other| (other != old).then_some(new)),
        Op::CswapLe => each!(|old, new, other| (other <= old).then_some(new)),
        Op::CswapLt => each!(|old, new, other| (other < old).then_some(new)),
        Op::CswapGe => each!(|old, new, other| (other >= old).then_some(new)),
        Op::CswapGt => each!(|old, new, other| (other > old).then_some(new)),
        Op::Mswap => each!(|old, new, mask| {
            let (taken, kept) =
                (bitwise(new, mask, |a, b| a & b), bitwise(old, mask, |a, b| a & !b));
            Some(bitwise(taken, kept, |a, b| a | b))
        }),
    }
}

/// Stores what `step` makes of each old value, operand and compare value.
#[inline(always)]
fn update<T: Number>(
    target: Shared,
    operand: &[u8],
    compare: &[u8],
    step: impl Fn(T, T, T) -> Option<T>,
) {
    let size = size_of::<T>();
    let element = |bytes: &[u8]| T::read_from_bytes(bytes).expect("cut to the element's size");
    let inputs = operand.chunks_exact(size).zip(compare.chunks_exact(size));
    for (index, (operand, compare)) in inputs.take(target.len() / size).enumerate() {
        let place = target.part(index * size, size);
        if let Some(value) =
            step(element(place.source().bytes()), element(operand), element(compare))
        {
            store::store(place, value.as_bytes());
        }
    }
}

#[inline(always)]
fn bitwise<T: Number>(mut a: T, b: T, combine: impl Fn(u8, u8) -> u8) -> T {
    a.as_mut_bytes().iter_mut().zip(b.as_bytes()).for_each(|(a, b)| *a = combine(*a, *b));
    a
}
