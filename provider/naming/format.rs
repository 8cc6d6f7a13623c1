//! Names as bytes. Each format has one length, because addresses are inserted in packed arrays.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};

use libfabric_sys::{
    FI_FORMAT_UNSPEC, FI_SOCKADDR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6, FI_SOCKADDR_IP,
};
use transport::{Address, Fault};
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// `FI_FORMAT_UNSPEC`: a native address, or either kind of sockaddr padded with zeros.
    Opaque,
    Ipv4,
    Ipv6,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct SockaddrIn {
    family: u16,
    port: U16,
    ip: [u8; 4],
    zero: [u8; 8],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct SockaddrIn6 {
    family: u16,
    port: U16,
    flow: u32,
    ip: [u8; 16],
    scope: u32,
}

const INET: u16 = libc::AF_INET as u16;
const INET6: u16 = libc::AF_INET6 as u16;

/// The IPv4 or IPv6 sockaddr that `bytes` start with, at any alignment.
pub(super) fn socket_address(bytes: &[u8]) -> Option<SocketAddr> {
    match u16::read_from_prefix(bytes).ok()?.0 {
        INET => {
            let (raw, _) = SockaddrIn::read_from_prefix(bytes).ok()?;
            Some(SocketAddrV4::new(raw.ip.into(), raw.port.get()).into())
        }
        INET6 => {
            let (raw, _) = SockaddrIn6::read_from_prefix(bytes).ok()?;
            Some(SocketAddrV6::new(raw.ip.into(), raw.port.get(), raw.flow, raw.scope).into())
        }
        _ => None,
    }
}

impl Format {
    /// The format of an `fi_info`. `fi_getinfo` answers a request for either family with one of
    /// them, so only a hand-made `fi_info` leaves the choice open, and it gets IPv4.
    pub fn from_raw(addr_format: u32) -> Option<Self> {
        match addr_format {
            FI_FORMAT_UNSPEC => Some(Self::Opaque),
            FI_SOCKADDR | FI_SOCKADDR_IP | FI_SOCKADDR_IN => Some(Self::Ipv4),
            FI_SOCKADDR_IN6 => Some(Self::Ipv6),
            _ => None,
        }
    }

    pub fn raw(self) -> u32 {
        match self {
            Self::Opaque => FI_FORMAT_UNSPEC,
            Self::Ipv4 => FI_SOCKADDR_IN,
            Self::Ipv6 => FI_SOCKADDR_IN6,
        }
    }

    #[allow(clippy::len_without_is_empty, reason = "the length of an address, which is never 0")]
    pub fn len(self) -> usize {
        match self {
            Self::Opaque => Address::LEN,
            Self::Ipv4 => size_of::<SockaddrIn>(),
            Self::Ipv6 => size_of::<SockaddrIn6>(),
        }
    }

    /// Whether this format can hold `name`.
    pub(super) fn holds(self, name: Name) -> bool {
        matches!(
            (self, name),
            (Self::Opaque, _)
                | (Self::Ipv4, Name::Socket(SocketAddr::V4(_)))
                | (Self::Ipv6, Name::Socket(SocketAddr::V6(_)))
        )
    }

    /// Checks bytes from the application. A sockaddr needs no padding.
    #[inline]
    pub fn decode(self, bytes: &[u8]) -> Result<Name, Fault> {
        let name = match bytes.first() {
            Some(&Address::MAGIC) => Name::Native(Address::parse(bytes)?),
            _ => Name::Socket(socket_address(bytes).ok_or(Fault::BadAddress)?),
        };
        self.holds(name).then_some(name).ok_or(Fault::BadAddress)
    }

    /// [`len`](Self::len) bytes, unless this format cannot hold `name`.
    pub fn encode(self, name: Name) -> Result<Vec<u8>, Fault> {
        let mut bytes = match name {
            _ if !self.holds(name) => return Err(Fault::BadAddress),
            Name::Native(address) => address.as_bytes().to_vec(),
            Name::Socket(SocketAddr::V4(socket)) => {
                let (port, ip) = (socket.port().into(), socket.ip().octets());
                SockaddrIn { family: INET, port, ip, zero: [0; 8] }.as_bytes().to_vec()
            }
            Name::Socket(SocketAddr::V6(socket)) => {
                let (port, ip) = (socket.port().into(), socket.ip().octets());
                let (flow, scope) = (socket.flowinfo(), socket.scope_id());
                SockaddrIn6 { family: INET6, port, flow, ip, scope }.as_bytes().to_vec()
            }
        };
        bytes.resize(self.len(), 0);
        Ok(bytes)
    }

    /// The source address of an endpoint whose application named none.
    pub fn wildcard(self) -> SocketAddr {
        match self {
            Self::Opaque | Self::Ipv4 => (Ipv4Addr::UNSPECIFIED, 0).into(),
            Self::Ipv6 => (Ipv6Addr::UNSPECIFIED, 0).into(),
        }
    }

    /// Where an endpoint with this `src_addr` listens for look-ups. It does so only if its
    /// application named a service or asked for socket addresses, which MPIs do not.
    pub fn listens_at(self, source: Option<Name>) -> Option<SocketAddr> {
        let socket = match source {
            Some(Name::Socket(socket)) => socket,
            _ => self.wildcard(),
        };
        (self != Self::Opaque || socket.port() != 0).then_some(socket)
    }
}

#[cfg(test)]
mod tests {
    use transport::Identity;

    use super::Format::*;
    use super::*;

    fn socket(text: &str) -> Name {
        Name::Socket(text.parse().unwrap())
    }

    #[test]
    fn a_name_survives_the_formats_that_hold_it_and_no_other() {
        let native = Name::Native(Address::new(Identity::fresh()));
        for (name, own) in
            [(native, Opaque), (socket("127.0.0.1:7"), Ipv4), (socket("[::1%3]:7"), Ipv6)]
        {
            for format in [Opaque, Ipv4, Ipv6] {
                if format == Opaque || format == own {
                    let bytes = format.encode(name).unwrap();
                    assert_eq!((bytes.len(), format.decode(&bytes)), (format.len(), Ok(name)));
                } else {
                    assert!(format.encode(name).is_err());
                    assert!(format.decode(&own.encode(name).unwrap()).is_err());
                }
            }
        }
    }

    #[test]
    fn socket_formats_are_real_sockaddrs() {
        let bytes = Ipv4.encode(socket("127.0.0.1:258")).unwrap();
        assert_eq!(bytes[2..8], [1, 2, 127, 0, 0, 1]);
        assert_eq!(Ipv4.len(), size_of::<libc::sockaddr_in>());
        assert_eq!(Ipv6.len(), size_of::<libc::sockaddr_in6>());
        for garbage in [&[][..], &bytes[..15], &[0; 64]] {
            assert_eq!(Opaque.decode(garbage), Err(Fault::BadAddress));
        }
    }

    #[test]
    fn only_a_service_or_a_socket_format_opens_a_port() {
        assert_eq!(Opaque.listens_at(None), None);
        assert_eq!(Opaque.listens_at(Some(socket("127.0.0.1:0"))), None);
        assert_eq!(Opaque.listens_at(Some(socket("127.0.0.1:7"))), "127.0.0.1:7".parse().ok());
        assert_eq!(Ipv6.listens_at(None), "[::]:0".parse().ok());
    }
}
