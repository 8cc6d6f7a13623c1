//! An endpoint of the plugin, with one peer and one message in flight each way.

use std::ffi::{CStr, c_void};
use std::ptr::{self, null_mut};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use libfabric_sys::*;
use transport::Address;

use super::Library;

/// Calls a slot of an object's ops table, as libfabric's inline functions do.
macro_rules! op {
    ($object:expr, $table:ident.$slot:ident($($argument:expr),*)) => {
        (*(*$object).$table).$slot.expect("providers fill every slot")($($argument),*)
    };
}

pub struct Endpoint {
    library: Library,
    /// In the order of opening.
    objects: Vec<*mut fid>,
    av: *mut fid_av,
    cq: *mut fid_cq,
    ep: *mut fid_ep,
    peer: fi_addr_t,
    /// Lent to the provider. They are freed only after the endpoint has closed.
    outgoing: Box<[u8]>,
    incoming: Box<[u8]>,
    /// A call has failed, so the provider may still hold the buffers.
    lent: bool,
}

impl Endpoint {
    /// Messages will be prefixes of `content`.
    pub fn open(library: Library, content: Vec<u8>) -> Result<Self> {
        let mut endpoint = Self {
            library,
            objects: Vec::new(),
            av: null_mut(),
            cq: null_mut(),
            ep: null_mut(),
            peer: FI_ADDR_NOTAVAIL,
            incoming: vec![0; content.len()].into(),
            outgoing: content.into(),
            lent: false,
        };
        let info = library.offer()?;
        // SAFETY: `info` has just come from the core, and no object keeps it.
        unsafe {
            let opened = endpoint.open_objects(info);
            (library.freeinfo)(info);
            opened.map(|()| endpoint)
        }
    }

    /// # Safety
    /// `info` is a result of `fi_getinfo`.
    unsafe fn open_objects(&mut self, info: *mut fi_info) -> Result<()> {
        let (library, none) = (self.library, null_mut::<c_void>());
        let mut av_attr = fi_av_attr { type_: FI_AV_TABLE, ..Default::default() };
        let mut cq_attr = fi_cq_attr { format: FI_CQ_FORMAT_MSG, ..Default::default() };
        // SAFETY: each call is as its man page says, on an object that has just been opened.
        unsafe {
            let fabric =
                self.keep("fi_fabric", |to| (library.fabric)((*info).fabric_attr, to, none))?;
            let domain =
                self.keep("fi_domain", |to| op!(fabric, ops.domain(fabric, info, to, none)))?;
            self.av = self.keep("fi_av_open", |to| {
                op!(domain, ops.av_open(domain, &raw mut av_attr, to, none))
            })?;
            self.cq = self.keep("fi_cq_open", |to| {
                op!(domain, ops.cq_open(domain, &raw mut cq_attr, to, none))
            })?;
            self.ep =
                self.keep("fi_endpoint", |to| op!(domain, ops.endpoint(domain, info, to, none)))?;
            let ep = self.ep.cast::<fid>();
            for (other, flags) in [(self.av.cast(), 0), (self.cq.cast(), FI_TRANSMIT | FI_RECV)] {
                library.check("fi_ep_bind", op!(ep, ops.bind(ep, other, flags)) as isize)?;
            }
            library.check("fi_enable", op!(ep, ops.control(ep, FI_ENABLE, none)) as isize)
        }
    }

    fn keep<T>(&mut self, call: &str, open: impl FnOnce(*mut *mut T) -> i32) -> Result<*mut T> {
        let mut object = null_mut();
        self.library.check(call, open(&raw mut object) as isize)?;
        self.objects.push(object.cast());
        Ok(object)
    }

    pub fn name(&self) -> Result<Vec<u8>> {
        let (mut name, mut len) = (vec![0u8; Address::LEN], Address::LEN);
        // SAFETY: `name` has room for `len` bytes.
        let code = unsafe {
            op!(self.ep, cm.getname(self.ep.cast(), name.as_mut_ptr().cast(), &raw mut len))
        };
        self.library.check("fi_getname", code as isize).map(|()| name)
    }

    pub fn meet(&mut self, name: &[u8]) -> Result<()> {
        Address::parse(name)?;
        let (name, peer) = (name.as_ptr().cast(), &raw mut self.peer);
        // SAFETY: `name` is one whole address.
        let inserted = unsafe { op!(self.av, ops.insert(self.av, name, 1, peer, 0, null_mut())) };
        ensure!(inserted == 1, "fi_av_insert refused the peer's address");
        Ok(())
    }

    /// Sends the first `send` bytes of the content, if given, and waits for a message if
    /// `receive`. Returns that message.
    pub fn exchange(
        &mut self,
        send: Option<usize>,
        receive: bool,
        limit: Duration,
    ) -> Result<&[u8]> {
        ensure!(!self.lent, "the endpoint has already failed");
        self.lent = true;
        let (ep, none, deadline) = (self.ep, null_mut(), Instant::now() + limit);
        if receive {
            let (buffer, len) = (self.incoming.as_mut_ptr().cast(), self.incoming.len());
            // SAFETY: the buffer is not touched until its completion, and outlives the endpoint.
            let code = unsafe { op!(ep, msg.recv(ep, buffer, len, none, FI_ADDR_UNSPEC, none)) };
            self.library.check("fi_recv", code)?;
        }
        let (mut unsent, mut received) = (send, 0);
        let mut awaited = usize::from(receive) + usize::from(send.is_some());
        while awaited > 0 {
            if let Some(len) = unsent {
                let buffer = self.outgoing[..len].as_ptr().cast();
                // SAFETY: the buffer never changes, and outlives the endpoint.
                let code = unsafe { op!(ep, msg.send(ep, buffer, len, none, self.peer, none)) };
                if code != -FI_EAGAIN as isize {
                    self.library.check("fi_send", code)?;
                    unsent = None;
                }
            }
            let Some(entry) = self.poll()? else {
                ensure!(Instant::now() < deadline, "nothing arrived for {limit:?}");
                thread::yield_now();
                continue;
            };
            awaited -= 1;
            if entry.flags & FI_RECV != 0 {
                received = entry.len;
            }
        }
        self.lent = false;
        Ok(&self.incoming[..received])
    }

    /// Polls in a short burst, so that a quick answer is not timed with a system call in it.
    fn poll(&self) -> Result<Option<fi_cq_msg_entry>> {
        let (cq, mut entry) = (self.cq, fi_cq_msg_entry::default());
        for _ in 0..100 {
            // SAFETY: there is room for one entry of the queue's format.
            match unsafe { op!(cq, ops.read(cq, (&raw mut entry).cast(), 1)) } {
                code if code == -FI_EAGAIN as isize => {}
                code if code == -FI_EAVAIL as isize => bail!(self.error()),
                code => return self.library.check("fi_cq_read", code).map(|()| Some(entry)),
            }
        }
        Ok(None)
    }

    /// The provider's words for the error entry that is waiting.
    fn error(&self) -> String {
        let (cq, mut entry) = (self.cq, fi_cq_err_entry::default());
        // SAFETY: the entry is of the newest size, and with no buffer the text is static.
        unsafe {
            op!(cq, ops.readerr(cq, &raw mut entry, 0));
            let text = op!(cq, ops.strerror(cq, entry.prov_errno, ptr::null(), null_mut(), 0));
            CStr::from_ptr(text).to_string_lossy().into_owned()
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        for &object in self.objects.iter().rev() {
            // SAFETY: it is open, and whatever was opened from it has been closed.
            unsafe { op!(object, ops.close(object)) };
        }
    }
}
