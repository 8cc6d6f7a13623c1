//! From a node and service to the addresses of an `fi_info`, by the rules of fi_getinfo(3).

use std::ffi::{CStr, CString};
use std::net::{SocketAddr, UdpSocket};
use std::{io, iter, ptr, slice};

use libfabric_sys::{FI_NUMERICHOST, FI_SOCKADDR, FI_SOCKADDR_IP, FI_SOURCE};

use super::format::socket_address;
use super::{Format, Name};

/// The arguments and hints of `fi_getinfo` that are about addresses.
#[derive(Clone, Copy, Default)]
pub struct Query<'a> {
    pub node: Option<&'a CStr>,
    pub service: Option<&'a CStr>,
    pub flags: u64,
    pub format: u32,
    pub source: Option<&'a [u8]>,
    pub destination: Option<&'a [u8]>,
}

/// The answer to a [`Query`]. There is always a source, if only a wildcard.
pub struct Ends {
    pub format: Format,
    pub source: Vec<u8>,
    pub destination: Option<Vec<u8>>,
}

impl Query<'_> {
    pub fn resolve(&self) -> io::Result<Ends> {
        let unsupported = || failure(format!("address format {} is not supported", self.format));
        let mut format = Format::from_raw(self.format).ok_or_else(unsupported)?;
        let named = self.node.is_some() || self.service.is_some();
        let names_source = self.flags & FI_SOURCE != 0;
        let hint = |bytes: Option<&[u8]>, replaced: bool| {
            let name = bytes.filter(|_| !replaced).map(|bytes| Format::Opaque.decode(bytes));
            name.transpose().map_err(|fault| failure(format!("an address in the hints: {fault}")))
        };
        let mut source = hint(self.source, named && names_source)?;
        let mut destination = hint(self.destination, named && !names_source)?;

        // If either family will do, the first address decides.
        let either = matches!(self.format, FI_SOCKADDR | FI_SOCKADDR_IP);
        if named {
            let open = either && source.or(destination).is_none();
            let family =
                if open { Format::Opaque } else { settle(format, either, source.or(destination)) };
            let socket = resolve(self.node, self.service, self.flags, family)?;
            if names_source && self.node.is_some() {
                require_local(socket)?;
            }
            *(if names_source { &mut source } else { &mut destination }) =
                Some(Name::Socket(socket));
        }
        format = settle(format, either, source.or(destination));
        if format == Format::Opaque {
            format = for_a_service([source, destination]);
        }

        let encode = |name| {
            let unfit =
                |_| failure(format!("{} is not of format {format:?}", super::straddr(name)));
            format.encode(name).map_err(unfit)
        };
        let source = encode(source.unwrap_or(Name::Socket(format.wildcard())))?;
        Ok(Ends { format, source, destination: destination.map(encode).transpose()? })
    }
}

fn settle(format: Format, either: bool, first: Option<Name>) -> Format {
    if either && first.is_some_and(|name| Format::Ipv6.holds(name)) { Format::Ipv6 } else { format }
}

/// A client or server that leaves the format open gets socket addresses, as from other providers:
/// such programs pass names around in buffers that are too short for a native one.
fn for_a_service(ends: [Option<Name>; 2]) -> Format {
    let ends = || ends.into_iter().flatten();
    let has_service = ends().any(|name| matches!(name, Name::Socket(socket) if socket.port() != 0));
    let suits = |format: &Format| has_service && ends().all(|name| format.holds(name));
    [Format::Ipv4, Format::Ipv6].into_iter().find(suits).unwrap_or(Format::Opaque)
}

fn require_local(mut socket: SocketAddr) -> io::Result<()> {
    socket.set_port(0);
    let refusal = |error| failure(format!("{} cannot be a source address: {error}", socket.ip()));
    UdpSocket::bind(socket).map(drop).map_err(refusal)
}

/// A socket address for `node` and `service` that `format` can hold, IPv4 if there is a choice, so
/// that client and server agree. `flags` may have `FI_SOURCE` and `FI_NUMERICHOST`. The node may
/// be a string address such as `fi_sockaddr_in://127.0.0.1:7471`.
pub fn resolve(
    node: Option<&CStr>,
    service: Option<&CStr>,
    flags: u64,
    format: Format,
) -> io::Result<SocketAddr> {
    let fail = |why: &dyn std::fmt::Display| {
        let (node, service) = (node.unwrap_or_default(), service.unwrap_or_default());
        failure(format!("cannot resolve node {node:?} and service {service:?}: {why}"))
    };
    let parts = node.and_then(split_string_address).filter(|_| service.is_none());
    let (node, service) = match &parts {
        Some((node, service)) => (Some(&**node).filter(|node| !node.is_empty()), Some(&**service)),
        None => (node, service),
    };
    // getaddrinfo would keep the low 16 bits.
    let port = service.and_then(|service| service.to_str().ok()?.trim().parse::<i128>().ok());
    if port.is_some_and(|port| u16::try_from(port).is_err()) {
        return Err(fail(&"a port is a number up to 65535"));
    }
    let found = getaddrinfo(node, service, flags).map_err(|why| fail(&why))?;
    let usable = found.into_iter().filter(|&socket| format.holds(Name::Socket(socket)));
    usable
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| fail(&"no address of the family asked for"))
}

fn split_string_address(text: &CStr) -> Option<(CString, CString)> {
    let (scheme, rest) = text.to_str().ok()?.split_once("://")?;
    let rest = rest.split(['/', '?']).next()?;
    let split = rest.rsplit_once(':').filter(|(_, service)| !service.ends_with(']'));
    let (node, service) = split.unwrap_or((rest, "0"));
    matches!(scheme, "fi_sockaddr" | "fi_sockaddr_in" | "fi_sockaddr_in6")
        .then_some((CString::new(node.trim_matches(['[', ']'])).ok()?, CString::new(service).ok()?))
}

/// The standard library's resolver knows neither service names nor these flags.
fn getaddrinfo(
    node: Option<&CStr>,
    service: Option<&CStr>,
    flags: u64,
) -> Result<Vec<SocketAddr>, String> {
    let flag = |ours: u64, theirs| if flags & ours != 0 { theirs } else { 0 };
    let pointer = |text: Option<&CStr>| text.map_or(ptr::null(), CStr::as_ptr);
    let mut list = ptr::null_mut();
    // SAFETY: zero is valid for every field of the hints, and the list is read only between a
    // successful call and its release.
    unsafe {
        let hints = libc::addrinfo {
            ai_flags: flag(FI_SOURCE, libc::AI_PASSIVE)
                | flag(FI_NUMERICHOST, libc::AI_NUMERICHOST),
            ai_socktype: libc::SOCK_STREAM,
            ..std::mem::zeroed()
        };
        let code = libc::getaddrinfo(pointer(node), pointer(service), &hints, &mut list);
        if code != 0 {
            return Err(CStr::from_ptr(libc::gai_strerror(code)).to_string_lossy().into_owned());
        }
        let found = iter::successors(list.as_ref(), |entry| entry.ai_next.as_ref())
            .map(|entry| slice::from_raw_parts(entry.ai_addr.cast(), entry.ai_addrlen as usize))
            .filter_map(socket_address)
            .collect();
        libc::freeaddrinfo(list);
        Ok(found)
    }
}

fn failure(text: String) -> io::Error {
    io::Error::new(io::ErrorKind::AddrNotAvailable, text)
}

#[cfg(test)]
mod tests {
    use libfabric_sys::{FI_ADDR_STR, FI_SOCKADDR_IN, FI_SOCKADDR_IN6};
    use transport::{Address, Identity};

    use super::*;
    use crate::naming::straddr;

    /// The source and destination as text. No case may need a name server.
    fn ends(query: Query) -> Option<String> {
        let ends = Query { flags: query.flags | FI_NUMERICHOST, ..query }.resolve().ok()?;
        let text = |bytes: &Vec<u8>| {
            assert_eq!(bytes.len(), ends.format.len());
            straddr(ends.format.decode(bytes).unwrap()).split_once("://").unwrap().1.to_owned()
        };
        Some(
            iter::once(&ends.source)
                .chain(&ends.destination)
                .map(text)
                .collect::<Vec<_>>()
                .join(" "),
        )
    }

    fn named(node: &'static CStr, service: &'static CStr) -> Query<'static> {
        let given = |text: &'static CStr| Some(text).filter(|text| !text.is_empty());
        Query { node: given(node), service: given(service), ..Query::default() }
    }

    #[test]
    fn a_node_is_the_destination_unless_flagged_as_the_source() {
        for (query, expected) in [
            (named(c"", c""), "0.0.0.0:0"),
            (named(c"127.0.0.1", c"7"), "0.0.0.0:0 127.0.0.1:7"),
            (named(c"", c"7"), "0.0.0.0:0 127.0.0.1:7"),
            (Query { flags: FI_SOURCE, ..named(c"", c"7") }, "0.0.0.0:7"),
            (Query { flags: FI_SOURCE, ..named(c"127.0.0.1", c"") }, "127.0.0.1:0"),
            (Query { format: FI_SOCKADDR, ..named(c"::1", c"7") }, "[::]:0 [::1]:7"),
            (named(c"fi_sockaddr_in6://[::1]:7?qos=3", c""), "[::]:0 [::1]:7"),
            (named(c"fi_sockaddr://127.0.0.1", c""), "0.0.0.0:0 127.0.0.1:0"),
        ] {
            assert_eq!(ends(query).as_deref(), Some(expected));
        }
    }

    #[test]
    fn an_open_format_becomes_a_sockaddr_only_with_a_service() {
        for (query, expected) in [
            (named(c"", c""), Format::Opaque),
            (named(c"127.0.0.1", c""), Format::Opaque),
            (named(c"127.0.0.1", c"7"), Format::Ipv4),
            (Query { flags: FI_SOURCE, ..named(c"", c"7") }, Format::Ipv4),
            (named(c"::1", c"7"), Format::Ipv6),
        ] {
            assert_eq!(query.resolve().unwrap().format, expected);
        }
    }

    #[test]
    fn addresses_in_hints_pass_through_unless_a_node_replaces_them() {
        let native = Name::Native(Address::new(Identity { endpoint: 9, context: 0 }));
        let native = Format::Opaque.encode(native).unwrap();
        let short = Format::Ipv4.encode(Name::Socket("127.0.0.2:5".parse().unwrap())).unwrap();
        let hints = Query { source: Some(&short), destination: Some(&native), ..Query::default() };
        assert_eq!(ends(hints).unwrap(), "127.0.0.2:5 0000000000000009");
        let hints = Query { service: Some(c"7"), ..hints };
        assert_eq!(ends(hints).unwrap(), "127.0.0.2:5 127.0.0.1:7");
        assert_eq!(
            ends(Query { flags: FI_SOURCE, ..hints }).unwrap(),
            "0.0.0.0:7 0000000000000009"
        );
    }

    #[test]
    fn what_does_not_resolve_or_fit_the_format_is_refused() {
        for query in [
            named(c"localhost", c"7"),
            named(c"127.0.0.1", c"65536"),
            Query { format: FI_SOCKADDR_IN, ..named(c"::1", c"7") },
            Query { format: FI_SOCKADDR_IN6, ..named(c"127.0.0.1", c"7") },
            Query { format: FI_ADDR_STR, ..Query::default() },
            Query { destination: Some(&[1, 2, 3]), ..Query::default() },
        ] {
            assert_eq!(ends(query), None);
        }
    }
}
