//! Making a fabric, and finding one that another process made.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs, io, process};

use crate::shared::Shared;
use crate::{Counters, FABRIC_VARIABLE, Host, Profile};

/// Hosts joined by one switch. Host `n` has the LID `n + 1`, or the address `10.77.0.(n + 1)`.
pub struct Fabric {
    pub(crate) shared: Shared,
    folder: PathBuf,
    /// The process that removes the folder.
    maker: Option<u32>,
}

impl Fabric {
    /// Makes a fabric under `/dev/shm`, which is removed when this is dropped. Panics if it cannot.
    pub fn new(profile: Profile, hosts: usize) -> Self {
        assert!(hosts <= 254, "the hosts share a /24 network");
        static MADE: AtomicU32 = AtomicU32::new(0);
        let folder = loop {
            let name = format!("standin-{}-{}", process::id(), MADE.fetch_add(1, Relaxed));
            let folder = Path::new("/dev/shm").join(name);
            match fs::create_dir(&folder) {
                Ok(()) => break folder,
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => panic!("cannot make {}: {error}", folder.display()),
            }
        };
        let shared = Shared::create(&folder).expect("the fabric's file can be made");
        let fabric = Self { shared, folder, maker: Some(process::id()) };
        for _ in 0..hosts {
            Host::plug_in(&fabric, profile, None);
        }
        fabric
    }

    /// The fabric that this process was started on.
    pub fn inherited() -> io::Result<Self> {
        let unset = || io::Error::other(format!("{FABRIC_VARIABLE} is not set"));
        let folder = PathBuf::from(env::var_os(FABRIC_VARIABLE).ok_or_else(unset)?);
        Ok(Self { shared: Shared::open(&folder)?, folder, maker: None })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    #[track_caller]
    pub fn host(&self, number: usize) -> Host<'_> {
        self.hosts().nth(number).unwrap_or_else(|| panic!("there is no host {number}"))
    }

    /// Every adapter, in the order in which they were added.
    pub fn hosts(&self) -> impl Iterator<Item = Host<'_>> {
        (0..self.shared.ports().len()).map(|index| Host { fabric: self, index })
    }

    /// The sums over all hosts.
    pub fn counters(&self) -> Counters {
        let mut counters = Counters::default();
        self.shared.ports().iter().for_each(|port| counters.add(&self.shared, port));
        counters
    }

    /// As [`Host::lose_packets`], for every host.
    pub fn lose_packets(&self, fraction: f64, seed: u64) {
        self.hosts().for_each(|host| host.lose_packets(fraction, seed ^ (host.index as u64) << 32));
    }

    /// From now on a region with remote access really holds its pages, so that a key which has
    /// outlived its mapping reaches the old ones. This needs io_uring, and makes RDMA slower.
    pub fn pin_pages(&self) -> io::Result<()> {
        io_uring::IoUring::new(1)?.submitter().register_buffers_sparse(1)?;
        self.shared.pins_pages().store(true, Relaxed);
        Ok(())
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        if self.maker == Some(process::id()) {
            _ = fs::remove_dir_all(&self.folder);
        }
    }
}
