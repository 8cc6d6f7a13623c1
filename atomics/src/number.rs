//! What each datatype does under C's operators.

use std::cmp::Ordering;

use half::{bf16, f16};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::long_double::LongDouble;

pub trait Number: Copy + PartialOrd + FromBytes + IntoBytes + Immutable {
    /// 1 or 0.
    fn truth(value: bool) -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    fn is_true(self) -> bool {
        self != Self::truth(false)
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn truth(value: bool) -> Self { value.into() }
            fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            fn minus(self, other: Self) -> Self { self.wrapping_sub(other) }
            fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
        }
    )*};
}
integers!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128);

macro_rules! reals {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn truth(value: bool) -> Self { u8::from(value).into() }
            fn plus(self, other: Self) -> Self { self + other }
            fn minus(self, other: Self) -> Self { self - other }
            fn times(self, other: Self) -> Self { self * other }
        }
    )*};
}
reals!(f16, bf16, f32, f64, LongDouble);

/// The real part, then the imaginary part.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Complex<T>([T; 2]);

impl<T: PartialEq> PartialOrd for Complex<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self == other).then_some(Ordering::Equal)
    }
}

impl<T: Number> Number for Complex<T> {
    fn truth(value: bool) -> Self {
        Self([T::truth(value), T::truth(false)])
    }

    fn plus(self, other: Self) -> Self {
        Self([0, 1].map(|part| self.0[part].plus(other.0[part])))
    }

    fn minus(self, other: Self) -> Self {
        Self([0, 1].map(|part| self.0[part].minus(other.0[part])))
    }

    /// The textbook product, as in Fortran. C's rescue of infinite products from NaN is left out.
    fn times(self, other: Self) -> Self {
        let ([a, b], [c, d]) = (self.0, other.0);
        Self([a.times(c).minus(b.times(d)), a.times(d).plus(b.times(c))])
    }
}
