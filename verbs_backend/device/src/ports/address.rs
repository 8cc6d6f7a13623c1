//! What a peer must know about our port.

use std::fmt;
use std::net::Ipv6Addr;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{GidKind, Link, PortInfo};

/// The bit of a partition key that marks a full member.
pub(super) const FULL_MEMBER: u16 = 0x8000;

const DEFAULT_KEY: u16 = 0xffff;
const MOST_READS: u8 = 63;
/// What a packed GID may leave out: the start of a mapped IPv4 address, the default subnet prefix,
/// or nothing.
const GID_STARTS: [&[u8]; 3] =
    [&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff], &[0xfe, 0x80, 0, 0, 0, 0, 0, 0], &[]];

/// The most payload in one packet: a power of two from 256 to 4,096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu(u8);

impl Mtu {
    /// The largest that is no more than `bytes`, or else the smallest.
    pub fn within(bytes: usize) -> Self {
        Self::from_verbs(bytes.max(256).ilog2() - 7)
    }

    pub fn bytes(self) -> usize {
        128 << self.0
    }

    pub(crate) fn from_verbs(code: u32) -> Self {
        Self(code.clamp(1, 5) as u8)
    }

    pub(crate) fn to_verbs(self) -> u32 {
        self.0.into()
    }
}

/// It travels in packets and in an endpoint's address, whose versions cover it. Any bytes can be
/// read as one, so [`route`](super::route) checks it before use. All zero means no port.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct PortAddress {
    /// A bit for each [`GidKind`] that `gid` has: InfiniBand alone, or one or both of the others.
    kinds: u8,
    mtu: u8,
    reads: u8,
    needs_grh: u8,
    lid: U16,
    pkey: U16,
    gid: [u8; 16],
}

const _: () = assert!(size_of::<PortAddress>() == PortAddress::LEN);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a valid RDMA port address")]
pub struct BadPortAddress;

impl PortAddress {
    pub const LEN: usize = 24;

    /// The address of an endpoint that has no RDMA port.
    pub fn none() -> Self {
        Self::new_zeroed()
    }

    pub(super) fn new(
        port: &PortInfo,
        gid: Ipv6Addr,
        kinds: impl IntoIterator<Item = GidKind>,
        pkey: u16,
        reads: u8,
    ) -> Self {
        let infiniband = port.link == Link::InfiniBand;
        Self {
            kinds: kinds.into_iter().fold(0, |bits, kind| bits | bit(kind)),
            mtu: port.mtu.0,
            reads,
            needs_grh: (infiniband && port.needs_grh).into(),
            lid: if infiniband { port.lid } else { 0 }.into(),
            pkey: pkey.into(),
            gid: gid.octets(),
        }
    }

    pub(super) fn within(self, most: Option<Mtu>) -> Self {
        Self { mtu: most.map_or(self.mtu, |most| most.0.min(self.mtu)), ..self }
    }

    /// The same port after a change of address. Peers rely on the MTU that they were told.
    pub(super) fn moved(self, port: &PortInfo, gid: Ipv6Addr, pkey: u16) -> Self {
        let lid = if self.link() == Link::InfiniBand { port.lid } else { 0 };
        Self { lid: lid.into(), pkey: pkey.into(), gid: gid.octets(), ..self }
    }

    /// Checks bytes from a peer. `None` if they say that it has no port.
    pub fn parse(bytes: &[u8]) -> Result<Option<Self>, BadPortAddress> {
        match Self::read_from_bytes(bytes) {
            Ok(address) if address.is_none() => Ok(None),
            Ok(address) if address.is_valid() => Ok(Some(address)),
            _ => Err(BadPortAddress),
        }
    }

    /// Appends a valid address in as few bytes as it needs, for an endpoint's address.
    pub fn pack(&self, bytes: &mut impl Extend<u8>) {
        let form = GID_STARTS.iter().position(|start| self.gid.starts_with(start)).unwrap_or(0);
        let has_key = self.pkey != DEFAULT_KEY;
        bytes.extend([
            self.kinds | self.mtu << 3 | self.needs_grh << 6 | u8::from(has_key) << 7,
            self.reads.min(MOST_READS) | (form as u8) << 6,
        ]);
        bytes.extend(
            (self.link() == Link::InfiniBand).then_some(self.lid.to_bytes()).into_iter().flatten(),
        );
        bytes.extend(has_key.then_some(self.pkey.to_bytes()).into_iter().flatten());
        bytes.extend(self.gid[GID_STARTS[form].len()..].iter().copied());
    }

    /// Takes what [`pack`](Self::pack) wrote from the front of `bytes`.
    pub fn unpack(bytes: &mut &[u8]) -> Option<Self> {
        let &[first, second] = bytes.split_off(..2)? else { return None };
        let (kinds, mtu, needs_grh) = (first & 7, first >> 3 & 7, first >> 6 & 1);
        let mut word = |is_there: bool, usual: u16| match is_there {
            true => U16::read_from_bytes(bytes.split_off(..2)?).ok(),
            false => Some(usual.into()),
        };
        let (lid, pkey) =
            (word(kinds == bit(GidKind::InfiniBand), 0)?, word(first >> 7 == 1, DEFAULT_KEY)?);
        let (start, mut gid) = (GID_STARTS.get(usize::from(second >> 6))?, [0; 16]);
        gid[..start.len()].copy_from_slice(start);
        gid[start.len()..].copy_from_slice(bytes.split_off(..16 - start.len())?);
        Some(Self { kinds, mtu, reads: second & MOST_READS, needs_grh, lid, pkey, gid })
            .filter(Self::is_valid)
    }

    pub fn is_none(&self) -> bool {
        *self == Self::none()
    }

    pub fn is_valid(&self) -> bool {
        let link_holds = match self.link() {
            Link::InfiniBand => is_unicast(self.lid()) && self.needs_grh <= 1,
            Link::Ethernet => {
                let roce = bit(GidKind::RoceV1) | bit(GidKind::RoceV2);
                self.kinds != 0 && self.kinds & !roce == 0 && self.lid == 0 && self.needs_grh == 0
            }
        };
        let ip = self.gid().to_canonical();
        link_holds
            && (1..=5).contains(&self.mtu)
            && self.pkey() & !FULL_MEMBER != 0
            && !(ip.is_unspecified() || ip.is_multicast())
    }

    pub fn link(&self) -> Link {
        if self.kinds == bit(GidKind::InfiniBand) { Link::InfiniBand } else { Link::Ethernet }
    }

    pub fn offers(&self, kind: GidKind) -> bool {
        self.kinds & bit(kind) != 0
    }

    pub fn lid(&self) -> u16 {
        self.lid.get()
    }

    pub fn gid(&self) -> Ipv6Addr {
        self.gid.into()
    }

    pub fn pkey(&self) -> u16 {
        self.pkey.get()
    }

    pub fn mtu(&self) -> Mtu {
        Mtu::from_verbs(self.mtu.into())
    }

    /// How many RDMA reads the port serves at once on one queue pair.
    pub fn reads(&self) -> u8 {
        self.reads
    }

    pub fn needs_grh(&self) -> bool {
        self.needs_grh != 0
    }
}

fn bit(kind: GidKind) -> u8 {
    1 << kind as u8
}

pub(super) fn is_unicast(lid: u16) -> bool {
    (1..0xc000).contains(&lid)
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_none() {
            return f.write_str("no RDMA port");
        } else if !self.is_valid() {
            return f.write_str("a malformed port address");
        }
        let ip = self.gid().to_canonical();
        match (self.offers(GidKind::RoceV1), self.offers(GidKind::RoceV2)) {
            (false, false) => write!(f, "InfiniBand LID {}, GID {}", self.lid(), self.gid()),
            (true, false) => write!(f, "RoCE v1 {ip}"),
            (false, true) => write!(f, "RoCE v2 {ip}"),
            (true, true) => write!(f, "RoCE v1 and v2 {ip}"),
        }?;
        write!(f, ", pkey {:#06x}, MTU {}", self.pkey(), self.mtu().bytes())
    }
}
