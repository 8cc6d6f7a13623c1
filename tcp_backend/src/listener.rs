//! The listening socket: its addresses and its port.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use settings::Settings;

use crate::epoll::{Epoll, Token};
use crate::{Error, Local, addresses, socket};

pub struct Listener {
    pub socket: OwnedFd,
    pub port: u16,
    pub advertised: Vec<Local>,
    /// The only addresses to use, or none if any will do.
    pub allowed: Vec<Local>,
    is_paused: bool,
}

impl Listener {
    pub fn open(seed: u64, settings: &Settings, epoll: &Epoll) -> Result<Self, Error> {
        let usable = addresses::usable(&platform::interfaces::list()?, &settings.network);
        let is_confined = !settings.network.is_empty();
        let ip = match usable[..] {
            [] if is_confined => {
                let names = Vec::from_iter(settings.network.iter().map(ToString::to_string));
                return Err(Error::NoMatch(names.join(",")));
            }
            [] => return Err(Error::NoAddress),
            [only] if is_confined => only.ip,
            _ if usable.iter().any(|local| local.ip.is_ipv6()) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        let socket = match &settings.tcp_ports {
            Some(ports) => listen_within(ip, ports, seed)?,
            None => socket::listen((ip, 0).into()).map_err(io::Error::from)?,
        };
        epoll.add(&socket, Token::Listener, EventFlags::IN).map_err(io::Error::from)?;
        Ok(Self {
            port: socket::local_address(&socket).map_err(io::Error::from)?.port(),
            socket,
            advertised: addresses::advertised(&usable),
            allowed: if is_confined { usable } else { Vec::new() },
            is_paused: false,
        })
    }

    pub fn allows(&self, ip: IpAddr) -> bool {
        self.allowed.is_empty() || self.allowed.iter().any(|local| local.ip == ip)
    }

    /// While it is paused, clients wait in the backlog and wake nobody.
    pub fn set_paused(&mut self, is_paused: bool, epoll: &Epoll) {
        if std::mem::replace(&mut self.is_paused, is_paused) != is_paused {
            let flags = if is_paused { EventFlags::empty() } else { EventFlags::IN };
            epoll.modify(&self.socket, Token::Listener, flags);
        }
    }
}

/// Starts at a random port, so that the ranks of a host seldom try the same ones.
fn listen_within(ip: IpAddr, ports: &RangeInclusive<u16>, seed: u64) -> Result<OwnedFd, Error> {
    let first = fastrand::Rng::with_seed(seed).u16(ports.clone());
    for port in (first..=*ports.end()).chain(*ports.start()..first) {
        match socket::listen((ip, port).into()) {
            Err(Errno::ADDRINUSE | Errno::ACCESS) => {}
            outcome => return Ok(outcome.map_err(io::Error::from)?),
        }
    }
    Err(Error::NoPort(ports.clone()))
}
