//! C's `long double`: x87 extended precision on x86-64, and IEEE binary128 on aarch64.

use std::cmp::Ordering;
use std::ffi::c_int;
use std::ops::{Add, Mul, Sub};

use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(16))]
pub struct LongDouble([u8; 16]);

// SAFETY: long_double.c touches only the 16 aligned bytes behind each reference.
unsafe extern "C" {
    safe fn rsmlx_ld_add(a: &mut LongDouble, b: &LongDouble);
    safe fn rsmlx_ld_sub(a: &mut LongDouble, b: &LongDouble);
    safe fn rsmlx_ld_mul(a: &mut LongDouble, b: &LongDouble);
    safe fn rsmlx_ld_set(a: &mut LongDouble, value: c_int);
    safe fn rsmlx_ld_order(a: &LongDouble, b: &LongDouble) -> c_int;
}

macro_rules! operator {
    ($trait:ident, $method:ident, $function:ident) => {
        impl $trait for LongDouble {
            type Output = Self;

            fn $method(mut self, other: Self) -> Self {
                $function(&mut self, &other);
                self
            }
        }
    };
}
operator!(Add, add, rsmlx_ld_add);
operator!(Sub, sub, rsmlx_ld_sub);
operator!(Mul, mul, rsmlx_ld_mul);

impl From<u8> for LongDouble {
    fn from(value: u8) -> Self {
        let mut number = Self::default();
        rsmlx_ld_set(&mut number, value.into());
        number
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let order = rsmlx_ld_order(self, other);
        (order != 2).then(|| order.cmp(&0))
    }
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}
