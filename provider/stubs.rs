//! Ops tables with no null slot: libfabric's inline calls jump through most of them unchecked.

use libfabric_sys::FI_ENOSYS;

use crate::guard::Status;

/// Builds an ops table with its `size` set. The slots after `stubs` return `-FI_ENOSYS`, and the
/// compiler insists that every slot is named:
///
/// `ops!(fi_ops { close: close, bind: bind } stubs { control, ops_open, tostr, ops_set })`
#[macro_export]
macro_rules! ops {
    ($table:ident { $($slot:ident: $function:expr),* $(,)? } $(stubs { $($stub:ident),* $(,)? })?) => {
        $table {
            size: size_of::<$table>(),
            $($slot: Some($function),)*
            $($($stub: $crate::stubs::enosys(),)*)?
        }
    };
}

/// A function for any slot, which returns `-FI_ENOSYS`.
pub const fn enosys<F: Stub>() -> Option<F> {
    Some(F::ENOSYS)
}

/// The type of a slot.
pub trait Stub {
    const ENOSYS: Self;
}

/// Implements [`Stub`] for functions of each tail of the list of argument types.
macro_rules! stubs {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<R: Status, $first, $($rest),*> Stub for unsafe extern "C" fn($first, $($rest),*) -> R {
            const ENOSYS: Self = {
                extern "C" fn stub<R: Status, $first, $($rest),*>(_: $first, $(_: $rest),*) -> R {
                    R::failure(-FI_ENOSYS)
                }
                stub::<R, $first, $($rest),*>
            };
        }
        stubs!($($rest)*);
    };
}
stubs!(A B C D E F G H I J K L M N O P);

#[cfg(test)]
mod tests {
    use std::ffi::c_int;
    use std::ptr::null_mut;

    use libfabric_sys::{fi_ops, fi_ops_atomic, fid};

    use super::*;

    #[test]
    fn a_table_has_its_size_its_functions_and_stubs_for_the_rest() {
        extern "C" fn close(_: *mut fid) -> c_int {
            7
        }
        static OPS: fi_ops =
            ops!(fi_ops { close: close } stubs { bind, control, ops_open, tostr, ops_set });
        assert_eq!(OPS.size, size_of::<fi_ops>());
        // SAFETY: neither function looks at its arguments.
        unsafe {
            assert_eq!(OPS.close.unwrap()(null_mut()), 7);
            assert_eq!(OPS.control.unwrap()(null_mut(), 0, null_mut()), -FI_ENOSYS);
        }
        let widest = fi_ops_atomic { compwritev: enosys(), ..Default::default() };
        assert!(widest.compwritev.is_some());
    }
}
