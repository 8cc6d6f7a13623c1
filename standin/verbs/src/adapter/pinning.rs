//! RDMA's copies between processes, which need nothing from the target.
//!
//! They usually go by address. An adapter instead keeps the pages that were there at registration,
//! whatever is mapped there later. Where the fabric asks for that, the owner registers the region
//! as a fixed buffer of an io_uring, which pins it in the same way. A peer borrows that ring, under
//! the lock on the owner's slot, and moves the bytes through a pipe.

use std::io;
use std::os::fd::{AsRawFd, IntoRawFd};

use io_uring::{IoUring, opcode, types};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use standin::shared::{REGIONS, Region};

use super::memory::{Buffers, index_of};

/// What any pipe holds.
const PIPE_BYTES: usize = 4096;

pub struct Pins(IoUring);

impl Pins {
    /// The open device's ring, which is made if need be. That fails if no descriptor is left.
    pub fn of(pins: &mut Option<Self>) -> io::Result<&Self> {
        if let Some(pins) = pins {
            return Ok(pins);
        }
        let ring = IoUring::new(1)?;
        ring.submitter().register_buffers_sparse(REGIONS as u32)?;
        Ok(pins.insert(Self(ring)))
    }

    fn set(&self, index: usize, address: u64, len: u64) -> io::Result<()> {
        let buffer = libc::iovec { iov_base: address as *mut _, iov_len: len as usize };
        // SAFETY: the kernel holds the pages itself, and touches them only for RDMA that the
        // program has allowed.
        unsafe { self.0.submitter().register_buffers_update(index as u32, &[buffer], None) }
    }

    /// Returns the ring's descriptor, or 0 for memory that io_uring will not pin: what is
    /// read-only, or backed by a file on disk.
    pub fn hold(&self, index: usize, region: &Region) -> i32 {
        self.set(index, region.address, region.len).map_or(0, |()| self.0.as_raw_fd())
    }

    pub fn release(&self, index: usize) {
        self.set(index, 0, 0).expect("an entry can be emptied");
    }
}

/// The far end of an RDMA read or write.
pub struct Far {
    pub pid: i32,
    pub region: Region,
    pub address: u64,
    pub is_read: bool,
}

fn all_of(len: usize, moved: isize) -> io::Result<()> {
    match moved {
        ..0 => Err(io::Error::last_os_error()),
        _ if moved as usize == len => Ok(()),
        _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
    }
}

impl Far {
    /// `ours` is this open device's ring, if it has one yet.
    pub fn transfer(&self, near: &Buffers, ours: &mut Option<Pins>) -> io::Result<()> {
        if self.region.pinned_by != 0 {
            return self.through_pins(near, Pins::of(ours)?);
        }
        let copy = if self.is_read { libc::process_vm_readv } else { libc::process_vm_writev };
        self.in_steps(near, 1 << 30, |near, far, iov_len| {
            let [near, far] = [near, far].map(|at| libc::iovec { iov_base: at as *mut _, iov_len });
            // SAFETY: the program has handed us the near bytes, and the kernel checks the far ones.
            all_of(iov_len, unsafe { copy(self.pid, &near, 1, &far, 1, 0) })
        })
    }

    fn in_steps(
        &self,
        near: &Buffers,
        most: usize,
        mut step: impl FnMut(usize, usize, usize) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut far = self.address as usize;
        for (near, len) in near.parts() {
            (0..len)
                .step_by(most)
                .try_for_each(|at| step(near + at, far + at, most.min(len - at)))?;
            far += len;
        }
        Ok(())
    }

    fn through_pins(&self, near: &Buffers, ours: &Pins) -> io::Result<()> {
        let owner = pidfd_open(
            Pid::from_raw(self.pid).expect("a slot has a process"),
            PidfdFlags::empty(),
        )?;
        let fd = pidfd_getfd(owner, self.region.pinned_by, PidfdGetfdFlags::empty())?;
        // SAFETY: the descriptor is ours now, and all our rings are made alike.
        let mut ring: IoUring =
            unsafe { IoUring::from_fd(fd.into_raw_fd(), ours.0.params().clone()) }?;
        // A peer that was killed may have left a result.
        ring.completion().for_each(drop);
        let (reader, writer) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
        let most = rustix::pipe::fcntl_getpipe_size(&reader).unwrap_or(PIPE_BYTES);
        let (reader, writer) = (reader.as_raw_fd(), writer.as_raw_fd());
        let buffer = index_of(self.region.key) as u16;
        self.in_steps(near, most, |near, far, len| {
            let entry = if self.is_read {
                opcode::WriteFixed::new(types::Fd(writer), far as _, len as u32, buffer).build()
            } else {
                // SAFETY: the program has handed us the near bytes.
                all_of(len, unsafe { libc::write(writer, near as _, len) })?;
                opcode::ReadFixed::new(types::Fd(reader), far as _, len as u32, buffer).build()
            };
            // SAFETY: the entry names only pinned pages and our pipe, and we wait for it.
            unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)?;
            while ring.completion().is_empty() {
                match ring.submit_and_wait(1) {
                    Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                    _ => {}
                }
            }
            all_of(len, ring.completion().next().map_or(0, |done| done.result().max(0) as isize))?;
            if self.is_read {
                // SAFETY: as for the write.
                all_of(len, unsafe { libc::read(reader, near as _, len) })
            } else {
                Ok(())
            }
        })
    }
}
