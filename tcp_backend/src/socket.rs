//! The system calls on sockets, with the options that all of ours have.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt,
};

use crate::hello::{self, Hello};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// How long data may stay unacknowledged, or the peer's window shut.
const USER_TIMEOUT_MS: u32 = 10_000;
/// How long the kernel keeps a silent client from us. It is longer than a peer tries to connect.
const DEFER_ACCEPT_S: i32 = 15;

fn open(ip: IpAddr) -> Result<OwnedFd> {
    let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, FLAGS, None)?;
    // An accepted socket inherits both from its listener.
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_tcp_user_timeout(&socket, USER_TIMEOUT_MS)?;
    Ok(socket)
}

/// For the options that rustix lacks.
fn set_option(socket: &OwnedFd, level: i32, name: i32, value: i32) -> Result<()> {
    let (at, len) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes at `at`, which are `value`.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, at, len) } {
        0 => Ok(()),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL)),
    }
}

pub fn listen(at: SocketAddr) -> Result<OwnedFd> {
    let socket = open(at.ip())?;
    if at.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    // A predecessor's connections may still be in TIME_WAIT.
    sockopt::set_socket_reuseaddr(&socket, at.port() != 0)?;
    set_option(&socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, DEFER_ACCEPT_S)?;
    net::bind(&socket, &at)?;
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

/// Starts to connect. The first send tells how that went.
pub fn connect(from: Option<IpAddr>, to: SocketAddr) -> Result<OwnedFd> {
    let socket = open(to.ip())?;
    if let Some(from) = from {
        // Otherwise each connection of the host would need a port of its own.
        set_option(&socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
        net::bind(&socket, &SocketAddr::new(from, 0))?;
    }
    match net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error),
    }
}

/// A new connection, and the address that it comes from.
pub fn accept(listener: &OwnedFd) -> Result<(OwnedFd, IpAddr)> {
    let (socket, from) = net::acceptfrom_with(listener, FLAGS)?;
    let from = SocketAddr::try_from(from.ok_or(Errno::CONNABORTED)?)?;
    Ok((socket, from.ip().to_canonical()))
}

pub fn local_address(socket: &OwnedFd) -> Result<SocketAddr> {
    let address = SocketAddr::try_from(net::getsockname(socket)?)?;
    Ok(SocketAddr::new(address.ip().to_canonical(), address.port()))
}

pub fn is_out_of_descriptors(error: Errno) -> bool {
    matches!(error, Errno::MFILE | Errno::NFILE)
}

/// Closes a connection and leaves the kernel to deliver what it holds. Unread input would make it
/// send a reset instead.
pub fn close(socket: OwnedFd) {
    let _ = net::shutdown(&socket, Shutdown::Write);
    discard_input(&socket);
}

fn discard_input(socket: &OwnedFd) {
    let (len, flags) = (i32::MAX as usize, libc::MSG_TRUNC);
    // SAFETY: with MSG_TRUNC, TCP drops the bytes and writes none of them: see tcp(7).
    unsafe { libc::recv(socket.as_raw_fd(), std::ptr::null_mut(), len, flags) };
}

/// A hello is the first thing sent, so the socket has room for all of it.
pub fn send_hello(socket: &OwnedFd, hello: Hello) -> Result<()> {
    let sent = net::send(socket, &hello.encode(), SendFlags::NOSIGNAL)?;
    if sent == hello::LEN { Ok(()) } else { Err(Errno::NOBUFS) }
}

/// As much of a hello as has come.
#[derive(Default)]
pub struct PartialHello(arrayvec::ArrayVec<u8, { hello::LEN }>);

impl PartialHello {
    /// Takes nothing from the socket that lies beyond the hello.
    pub fn receive(&mut self, socket: &OwnedFd) -> Result<&[u8]> {
        let bytes = &mut [0; hello::LEN][self.0.len()..];
        match net::recv(socket, &mut *bytes, RecvFlags::empty()) {
            Ok((0, _)) => return Err(Errno::CONNRESET),
            Ok((len, _)) => self.0.extend(bytes[..len].iter().copied()),
            Err(Errno::AGAIN) => {}
            Err(error) => return Err(error),
        }
        Ok(&self.0)
    }
}
