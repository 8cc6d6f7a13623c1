//! Inserting peers by node and service.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::IpAddr;
use std::sync::Arc;

use engine::Name;
use libfabric_sys::*;

use super::AddressVector;
use crate::guard::guard;
use crate::handle::{Object, require};
use crate::naming;

pub unsafe extern "C" fn insert_one(
    av: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    index: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the same arguments, as a range of one.
    unsafe { insert_range(av, node, 1, service, 1, index, flags, context) }
}

pub unsafe extern "C" fn insert_range(
    av: *mut fid_av,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    services: usize,
    indices: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the pointers are as fi_av(3) says.
    let insert = || unsafe {
        let av = Arc::<AddressVector>::of(av)?;
        require(!node.is_null(), FI_EINVAL)?;
        let node = CStr::from_ptr(node).to_str().map_err(|_| -FI_EINVAL)?;
        let service = (!service.is_null()).then(|| CStr::from_ptr(service));
        require(successor(node, nodes.saturating_sub(1)).is_some(), FI_EINVAL)?;
        let names = (0..nodes).flat_map(|step| {
            let node = successor(node, step).and_then(|node| CString::new(node).ok());
            let first = naming::resolve(node.as_deref(), service, 0, av.domain.format).ok();
            (0..services).map(move |step| {
                let mut socket = first?;
                socket.set_port(socket.port().checked_add(step.try_into().ok()?)?);
                Some(Name::Socket(socket))
            })
        });
        av.insert_all(names.map(|name| name.ok_or(-FI_EADDRNOTAVAIL)), indices, flags, context)
    };
    guard(|| insert().unwrap_or_else(|code| code))
}

/// The node `steps` after `node`: a later IP address, or a host name with a higher final number.
fn successor(node: &str, steps: usize) -> Option<String> {
    if steps == 0 {
        return Some(node.into());
    }
    Some(match node.parse() {
        Ok(IpAddr::V4(ip)) => {
            IpAddr::from(ip.to_bits().checked_add(steps.try_into().ok()?)?.to_be_bytes())
                .to_string()
        }
        Ok(IpAddr::V6(ip)) => {
            IpAddr::from(ip.to_bits().checked_add(steps as u128)?.to_be_bytes()).to_string()
        }
        Err(_) => {
            let (stem, digits) =
                node.split_at(node.trim_end_matches(|c: char| c.is_ascii_digit()).len());
            format!(
                "{stem}{:0width$}",
                digits.parse::<usize>().ok()?.checked_add(steps)?,
                width = digits.len()
            )
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_count_up_by_address_or_by_final_number() {
        assert_eq!(successor("127.0.0.255", 1).unwrap(), "127.0.1.0");
        assert_eq!(successor("::1", 2).unwrap(), "::3");
        assert_eq!(successor("node009", 2).unwrap(), "node011");
        assert_eq!(successor("login", 0).unwrap(), "login");
        assert_eq!(successor("login", 1), None);
    }
}
