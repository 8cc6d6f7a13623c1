//! System V shared memory that outlives no job.
//!
//! Each segment is marked for removal as soon as it is attached, so the kernel frees it when the
//! last process lets go, however that comes about. Linux still lets others attach it by id.
//! Unlike a file in `/dev/shm` it cannot run out of space later and raise SIGBUS.

use std::io;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null, null_mut};

use platform::fork::Owner;
use transport::Fault;

pub type Id = libc::c_int;

/// What the kernel says about a segment.
pub struct Status {
    pub len: usize,
    /// Its creator, as our process namespace numbers it; 0 if that cannot see it.
    pub creator: libc::pid_t,
}

/// The status of segment `id`, if it exists and belongs to our user.
pub fn status(id: Id) -> Result<Status, Fault> {
    let mut status = MaybeUninit::<libc::shmid_ds>::zeroed();
    // SAFETY: `status` is writable, and all zeroes is a valid value of it.
    let (result, status) =
        unsafe { (libc::shmctl(id, libc::IPC_STAT, status.as_mut_ptr()), status.assume_init()) };
    match result {
        0 if status.shm_perm.cuid == rustix::process::geteuid().as_raw() => {
            Ok(Status { len: status.shm_segsz, creator: status.shm_cpid })
        }
        ..0 if io::Error::last_os_error().kind() != io::ErrorKind::PermissionDenied => {
            Err(Fault::Unreachable)
        }
        _ => Err(Fault::OtherUser),
    }
}

/// The id of every segment that we may read.
pub fn all() -> impl Iterator<Item = Id> {
    const SHM_STAT: libc::c_int = 13;
    const SHM_INFO: libc::c_int = 14;
    let ask = |index, command| {
        let mut answer = MaybeUninit::<libc::shmid_ds>::zeroed();
        // SAFETY: `answer` is writable, and the larger of what the two commands write.
        unsafe { libc::shmctl(index, command, answer.as_mut_ptr()) }
    };
    (0..=ask(0, SHM_INFO)).map(move |index| ask(index, SHM_STAT)).filter(|&id| id >= 0)
}

/// An attached segment. A forked child does not inherit it.
pub struct Mapping {
    pub id: Id,
    start: NonNull<u8>,
    owner: Owner,
}

// SAFETY: a mapping belongs to the process, and this type only hands out its address.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// A new, zeroed segment that only our user can attach.
    pub fn create(len: usize) -> io::Result<Self> {
        // SAFETY: no pointers are involved.
        let id = unsafe { libc::shmget(libc::IPC_PRIVATE, len, libc::IPC_CREAT | 0o600) };
        if id < 0 {
            return Err(io::Error::last_os_error());
        }
        let mapping = Self::attach(id, len);
        // SAFETY: IPC_RMID ignores its buffer.
        unsafe { libc::shmctl(id, libc::IPC_RMID, null_mut()) };
        mapping
    }

    pub fn attach(id: Id, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { libc::shmat(id, null(), 0) };
        let start = NonNull::new(start).filter(|start| start.addr().get() != usize::MAX);
        let start = start.ok_or_else(io::Error::last_os_error)?;
        // SAFETY: the advice covers only the mapping just made.
        unsafe { libc::madvise(start.as_ptr(), len, libc::MADV_DONTFORK) };
        Ok(Self { id, start: start.cast(), owner: Owner::this_process() })
    }

    #[inline(always)]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn is_inherited(&self) -> bool {
        !self.owner.is_this_process()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: this is the address that `shmat` returned, and nothing borrows it any more.
            unsafe { libc::shmdt(self.start.as_ptr().cast()) };
        }
    }
}
