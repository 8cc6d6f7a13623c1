//! Where an address comes from, so that an error can name the peer and say why it is out of reach.
//!
//! None of this chooses a path: host names and namespaces can look alike on different machines.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Address, Fault};

const NAME_LEN: usize = 12;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Origin {
    /// Linux has no process id above 2^22.
    process: [u8; 3],
    /// A hash of the running kernel and the IPC namespace, or zeros if they are not known.
    ipc: [u8; 3],
    /// The end of the host's name, padded in front with zeros.
    name: [u8; NAME_LEN],
}

fn ipc_namespace() -> Option<u32> {
    let mut hasher = DefaultHasher::new();
    std::fs::metadata("/proc/thread-self/ns/ipc").ok()?.ino().hash(&mut hasher);
    std::fs::read("/proc/sys/kernel/random/boot_id").ok()?.hash(&mut hasher);
    Some(hasher.finish() as u32 | 1)
}

impl Address {
    /// Records this process and its host. The transports must have filled in their parts.
    pub fn set_origin(&mut self) {
        let uname = rustix::system::uname();
        let name = uname.nodename().to_bytes().split(|&byte| byte == b'.').next();
        self.set_origin_to(std::process::id(), ipc_namespace(), name.unwrap_or_default());
    }

    fn set_origin_to(&mut self, process: u32, ipc: Option<u32>, name: &[u8]) {
        let low = |number: u32| std::array::from_fn(|index| number.to_le_bytes()[index]);
        (self.origin.process, self.origin.ipc) = (low(process), low(ipc.unwrap_or(0)));
        // The end of a name is what tells the hosts of a cluster apart.
        let spare = if self.has_network() { 0 } else { self.network.len() - 1 };
        let places = self.origin.name.iter_mut().rev();
        let places = places.chain(self.network.iter_mut().rev().take(spare));
        places.zip(name.iter().rev()).for_each(|(place, &byte)| *place = byte);
    }

    fn host(&self) -> impl fmt::Display {
        let front = if self.has_network() { &[][..] } else { &self.network };
        let name = front.iter().chain(&self.origin.name).filter(|&&byte| byte != 0);
        fmt::from_fn(move |f| {
            name.clone().try_for_each(|byte| write!(f, "{}", byte.escape_ascii()))
        })
    }

    fn has_same_host_name(&self, other: &Self) -> bool {
        self.origin.name == other.origin.name
    }

    fn shares_ipc_with(&self, other: &Self) -> bool {
        self.has_same_host_name(other)
            && self.origin.ipc == other.origin.ipc
            && self.origin.ipc != [0; 3]
    }

    /// The endpoint, its process and its host, for a message.
    pub fn describe(&self) -> impl fmt::Display {
        let [low, middle, high] = self.origin.process;
        let process = u32::from_le_bytes([low, middle, high, 0]);
        fmt::from_fn(move |f| write!(f, "{self} (process {process} on {})", self.host()))
    }

    /// What a transport's failure to connect to `peer` means, given where the two ends are.
    pub fn diagnose(&self, peer: &Self, cause: Fault) -> Fault {
        let is_local = self.shares_ipc_with(peer) && self.has_local() && peer.has_local();
        match cause {
            // On another host, the peer's segment id is somebody else's or nobody's.
            Fault::OtherUser if !self.has_same_host_name(peer) => Fault::Unreachable,
            Fault::Unreachable if is_local && !(self.has_network() && peer.has_network()) => {
                Fault::Gone
            }
            _ => cause,
        }
    }

    /// The cause and the remedy, for a message that names both ends.
    pub fn explain(&self, peer: &Self, cause: Fault) -> impl fmt::Display {
        let apart = if !self.has_local() || !peer.has_local() {
            "shared memory is switched off"
        } else if self.has_same_host_name(peer) {
            "the peer is in another IPC namespace (start containers with --ipc=host)"
        } else {
            "the peer is on another host, or in a container with another IPC namespace"
        };
        fmt::from_fn(move |f| {
            let lacking: &dyn fmt::Display = match (self.has_network(), peer.has_network()) {
                _ if cause != Fault::Unreachable => return write!(f, "{cause}"),
                (true, true) => {
                    return f.write_str(
                        "their RDMA adapters are on different subnets or fabrics, with no route \
                         between them; `rsmlx ping` between the hosts says more",
                    );
                }
                (false, false) => &"at either end",
                (true, false) => &format_args!("on {}", peer.host()),
                (false, true) => &format_args!("on {}", self.host()),
            };
            write!(
                f,
                "{apart}, and there is no adapter in use {lacking}; `rsmlx doctor` there says why"
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Identity;

    fn address(name: &str, ipc: u32, has_network: bool) -> Address {
        let mut address = Address::new(Identity { endpoint: 7, context: 0 });
        (address.local[0], address.network[0]) = (1, has_network.into());
        address.set_origin_to(4_194_304, Some(ipc), name.as_bytes());
        address
    }

    #[test]
    fn a_long_host_name_keeps_its_end_and_spares_the_network_part() {
        let [without, with] = [false, true].map(|network| address("ip-172-31-22-101", 1, network));
        assert_eq!(
            without.describe().to_string(),
            "rsmlx://0000000000000007 (process 4194304 on ip-172-31-22-101)"
        );
        assert!(!without.has_network() && !address(&"n".repeat(64), 1, false).has_network());
        assert_eq!((&*with.host().to_string(), &with.network[1..]), ("72-31-22-101", &[0; 29][..]));
    }

    #[test]
    fn each_reason_for_having_no_path_is_named() {
        let here = address("node1", 1, false);
        let says = |from: Address, to: Address, cause, words: &str| {
            let text = from.explain(&to, from.diagnose(&to, cause)).to_string();
            assert!(text.contains(words), "{text}");
        };
        says(here, address("node1", 2, false), Fault::Unreachable, "is in another IPC namespace");
        says(here, address("node2", 2, true), Fault::OtherUser, "no adapter in use on node1");
        says(here, here, Fault::OtherUser, "another user");
        says(here, here, Fault::Unreachable, "has ended");
        let [ours, theirs] = ["node1", "node2"].map(|name| address(name, 1, true));
        says(ours, theirs, Fault::Unreachable, "different subnets");
    }
}
