//! Registering the application's buffers.
//!
//! The locked-memory limit and the address space belong to the process, so all ports share one
//! cache. It starts with the first cached registration and ends with its last user.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use platform::Shared;
use platform::fork::PerProcess;

use super::cache::{Bounds, Cache, Key, Lookup};
use super::region::{MemoryAccess, Region};
use crate::error::{Error, Result};
use crate::{Port, Span, locked_limit};

const MOST_ENTRIES: usize = 1024;
const MOST_BYTES: u64 = 4 << 30;

#[derive(Default)]
struct SharedCache {
    users: usize,
    next_user: u64,
    /// `Some(None)` if the kernel would not let us watch memory.
    cache: Option<Option<Cache<Region>>>,
}

impl SharedCache {
    fn lock() -> MutexGuard<'static, Self> {
        static SHARED: PerProcess<Mutex<SharedCache>> = PerProcess::new();
        SHARED.get().lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn running(&mut self) -> Option<&mut Cache<Region>> {
        self.cache.as_mut()?.as_mut()
    }

    fn started(&mut self) -> Option<&mut Cache<Region>> {
        self.cache.get_or_insert_with(|| {
            // Queues, pools and transfers under way need the other half.
            let bytes = locked_limit().0.map_or(MOST_BYTES, |limit| MOST_BYTES.min(limit / 2));
            let bytes = bytes.try_into().unwrap_or(usize::MAX);
            Cache::new(Bounds { entries: MOST_ENTRIES, bytes })
                .inspect_err(|error| {
                    log::info!("registering memory for each transfer: no userfaultfd ({error})");
                })
                .ok()
        });
        self.running()
    }
}

/// Registers a range, at the cache's expense if memory or the adapter's table has run out.
pub(super) fn register(
    port: &Port,
    at: *mut u8,
    len: usize,
    access: MemoryAccess,
) -> Result<Region> {
    Region::new(port, at, len, access).or_else(|error| {
        let short = match &error {
            Error::Verb { source, .. } => source.raw_os_error() != Some(libc::EFAULT),
            other => matches!(other, Error::LockedMemory { .. }),
        };
        if short && SharedCache::lock().running().is_some_and(Cache::shed) {
            Region::new(port, at, len, access)
        } else {
            Err(error)
        }
    })
}

pub struct Registrar {
    port: Port,
    /// Our name in the cache, if we use it.
    user: Option<u64>,
    hits: AtomicU64,
    misses: AtomicU64,
}

impl Registrar {
    /// Without `cache`, each registration covers its exact range and ends when it is dropped.
    pub fn new(port: &Port, cache: bool) -> Self {
        let user = (cache && !port.is_inherited()).then(|| {
            let mut shared = SharedCache::lock();
            shared.users += 1;
            shared.next_user += 1;
            shared.next_user
        });
        Self { port: port.clone(), user, hits: 0.into(), misses: 0.into() }
    }

    /// Makes `buffer`, which must not be empty, reachable until the result is dropped.
    pub fn acquire(&self, buffer: Shared, access: MemoryAccess) -> Result<Registration> {
        if self.port.is_inherited() {
            return Err(Error::Forked);
        }
        let (start, end) = (buffer.address(), buffer.address().saturating_add(buffer.len()));
        let key = self.user.map(|user| Key { user, start, end, access });
        let found = key.and_then(|key| Some(SharedCache::lock().started()?.find(&key)));
        if let Some(Lookup::Hit(region)) = found {
            self.hits.fetch_add(1, Relaxed);
            return Ok(Registration { region, buffer });
        }
        self.misses.fetch_add(1, Relaxed);
        // Pinning is slow, so it runs unlocked. The pages cannot change: they are in use.
        let region = Arc::new(register(
            &self.port,
            std::ptr::with_exposed_provenance_mut(start),
            buffer.len(),
            access,
        )?);
        if let (Some(key), Some(Lookup::Miss)) = (key, found)
            && let Some(cache) = SharedCache::lock().running()
        {
            cache.insert(key, &region);
        }
        Ok(Registration { region, buffer })
    }

    /// Unpins cached pages that the application has given up. Call it now and then.
    pub fn sweep(&self) {
        if self.user.is_some()
            && let Some(cache) = SharedCache::lock().running()
        {
            cache.sweep();
        }
    }

    /// How many registrations came from the cache.
    pub fn hits(&self) -> u64 {
        self.hits.load(Relaxed)
    }

    /// How many were asked of the kernel.
    pub fn misses(&self) -> u64 {
        self.misses.load(Relaxed)
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        let Some(user) = self.user.filter(|_| !self.port.is_inherited()) else { return };
        let mut shared = SharedCache::lock();
        shared.users -= 1;
        if shared.users == 0 {
            shared.cache = None;
        } else if let Some(cache) = shared.running() {
            cache.forget(user);
        }
    }
}

/// A buffer that the adapter can reach, at its own virtual address. Dropping it is the release.
pub struct Registration {
    region: Arc<Region>,
    buffer: Shared,
}

impl Registration {
    pub fn lkey(&self) -> u32 {
        self.region.lkey
    }

    /// Give it to a peer only if remote access was asked for.
    pub fn rkey(&self) -> u32 {
        self.region.rkey
    }

    /// The part of the buffer that lies within `len` bytes from `offset`.
    pub fn span(&self, offset: usize, len: u32) -> Span {
        let part = self.buffer.part(offset, len as usize);
        Span { address: part.address() as u64, len: part.len() as u32, lkey: self.lkey() }
    }
}
