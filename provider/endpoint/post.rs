//! Posting operations: a short way for ordinary ones, and one general way for everything else.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use engine::{ANY_SOURCE, Action, Buffers, Error, Flags, Request};
use libfabric_sys::*;
use transport::{Buffer, Fault};

use super::{Endpoint, Port, Role};
use crate::errno;
use crate::handle::{Result, require};
use crate::limits::INJECT_SIZE;

const _: () = assert!(ANY_SOURCE == FI_ADDR_UNSPEC && INJECT_SIZE == engine::MAX_INJECT);

const DIRECTORY_PATIENCE: Duration = Duration::from_secs(1);

macro_rules! same_bits {
    ($($ours:ident = $theirs:ident),* $(,)?) => { $(const _: () = assert!(Flags::$ours.bits() == $theirs);)* };
}
same_bits! {
    MESSAGE = FI_MSG, RMA = FI_RMA, TAGGED = FI_TAGGED, ATOMIC = FI_ATOMIC, COLLECTIVE = FI_COLLECTIVE,
    READ = FI_READ, WRITE = FI_WRITE, RECEIVE = FI_RECV, SEND = FI_SEND,
    REMOTE_READ = FI_REMOTE_READ, REMOTE_WRITE = FI_REMOTE_WRITE,
    MULTI_RECEIVE = FI_MULTI_RECV, DATA = FI_REMOTE_CQ_DATA, PEEK = FI_PEEK, FENCE = FI_FENCE,
    COMPLETION = FI_COMPLETION, INJECT = FI_INJECT, INJECT_COMPLETE = FI_INJECT_COMPLETE,
    TRANSMIT_COMPLETE = FI_TRANSMIT_COMPLETE, DELIVERY_COMPLETE = FI_DELIVERY_COMPLETE,
    MATCH_COMPLETE = FI_MATCH_COMPLETE, DISCARD = FI_DISCARD, CLAIM = FI_CLAIM,
}

/// Any operation, in a form that can be kept and tried again. Its flags may hold `FI_TRIGGER`.
#[derive(Clone)]
pub enum Operation {
    Transmit(Request),
    Receive(Wanted),
}

#[derive(Clone)]
pub struct Wanted {
    pub source: u64,
    pub buffers: Buffers,
    pub tag: u64,
    pub ignore: u64,
    pub flags: Flags,
    pub context: usize,
}

impl Operation {
    pub fn context(&self) -> usize {
        match self {
            Self::Transmit(request) => request.context,
            Self::Receive(wanted) => wanted.context,
        }
    }

    fn flags(&self) -> Flags {
        match self {
            Self::Transmit(request) => request.flags,
            Self::Receive(wanted) => wanted.flags,
        }
    }
}

impl Endpoint {
    #[inline(always)]
    pub fn transmit_flags(&self) -> u64 {
        self.transmit_flags.load(Relaxed)
    }

    #[inline(always)]
    pub fn receive_flags(&self) -> u64 {
        self.receive_flags.load(Relaxed)
    }

    /// The whole of a tagged inject, if the transport takes it at once.
    #[inline(always)]
    pub fn try_inject(&self, to: u64, body: Buffer, tag: u64, data: Option<u64>) -> bool {
        self.worker.permits(FI_SEND)
            && self.worker.context.try_with(
                #[inline(always)]
                |engine| engine.try_inject(to, body, tag, data),
            ) == Some(true)
    }

    /// The whole of a send of one buffer, if it finds the way clear.
    #[inline(always)]
    pub fn try_send(
        &self,
        to: u64,
        body: Buffer,
        tag: u64,
        data: u64,
        flags: u64,
        context: usize,
    ) -> bool {
        flags & FI_TRIGGER == 0
            && self.worker.permits(FI_SEND)
            && self.worker.context.try_with(
                #[inline(always)]
                |engine| {
                    engine.try_send(to, body, tag, data, Flags::from_bits_retain(flags), context)
                },
            ) == Some(true)
    }

    /// The whole of an RMA write to an address and key, if it is a short one that finds the way clear.
    #[inline(never)]
    pub fn try_write(
        &self,
        to: u64,
        body: Buffer,
        at: (u64, u64),
        flags: u64,
        context: usize,
    ) -> bool {
        flags & FI_TRIGGER == 0
            && self.worker.permits(FI_SEND)
            && self.worker.context.try_with(|engine| {
                engine.try_write(to, body, at, Flags::from_bits_retain(flags), context)
            }) == Some(true)
    }

    /// The whole of posting a receive, if it is a plain one that no message waits for.
    #[inline(always)]
    pub fn try_receive(
        &self,
        source: u64,
        buffer: Buffer,
        tag: u64,
        ignore: u64,
        flags: u64,
        context: usize,
    ) -> bool {
        let source = if self.directed { source } else { ANY_SOURCE };
        flags & FI_TRIGGER == 0
            && self.worker.permits(FI_RECV)
            && self.worker.context.try_with(
                #[inline(always)]
                |engine| {
                    engine.try_receive(
                        source,
                        buffer,
                        tag,
                        ignore,
                        Flags::from_bits_retain(flags),
                        context,
                    )
                },
            ) == Some(true)
    }

    /// # Safety
    /// With `FI_TRIGGER`, `context` is as fi_trigger(3) says. So too for the next two.
    #[inline(always)]
    pub unsafe fn send(
        &self,
        to: u64,
        buffers: &[Buffer],
        tag: u64,
        data: u64,
        flags: u64,
        context: usize,
    ) -> Result {
        let (ordinary, flags) = (flags & FI_TRIGGER == 0, Flags::from_bits_retain(flags));
        if ordinary && self.worker.permits(FI_SEND) {
            let sent = self.worker.context.lock().send(to, buffers, tag, data, flags, context);
            match sent {
                Ok(()) => return Ok(()),
                Err(Error::Again) => return Err(self.port.full()),
                Err(_) => {}
            }
        }
        let request = Request {
            to,
            local: buffers.into(),
            action: Action::Send { tag },
            data,
            flags,
            context,
        };
        // SAFETY: the caller's promise.
        unsafe { self.post(Operation::Transmit(request)) }
    }

    #[inline(always)]
    pub unsafe fn submit(&self, request: Request) -> Result {
        if request.flags.bits() & FI_TRIGGER == 0 && self.worker.permits(FI_SEND) {
            let submitted = self.worker.context.lock().submit(&request);
            match submitted {
                Ok(()) => return Ok(()),
                Err(Error::Again) => return Err(self.port.full()),
                Err(_) => {}
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.post(Operation::Transmit(request)) }
    }

    #[inline(always)]
    pub unsafe fn receive(
        &self,
        source: u64,
        buffers: &[Buffer],
        tag: u64,
        ignore: u64,
        flags: u64,
        context: usize,
    ) -> Result {
        let (ordinary, flags) = (flags & FI_TRIGGER == 0, Flags::from_bits_retain(flags));
        let source = if self.directed { source } else { ANY_SOURCE };
        if ordinary
            && self.worker.permits(FI_RECV)
            && self
                .worker
                .context
                .lock()
                .receive(source, buffers, tag, ignore, flags, context)
                .is_ok()
        {
            return Ok(());
        }
        let wanted = Wanted { source, buffers: buffers.into(), tag, ignore, flags, context };
        // SAFETY: the caller's promise.
        unsafe { self.post(Operation::Receive(wanted)) }
    }

    /// The general way. An operation that the short way refused has changed nothing.
    #[cold]
    unsafe fn post(&self, operation: Operation) -> Result {
        let (port, flags) = (&self.port, operation.flags());
        let permitted = match &operation {
            Operation::Transmit(request) => {
                let len = engine::total_len(request.local.as_slice());
                require(!flags.contains(Flags::INJECT) || len <= INJECT_SIZE, FI_EMSGSIZE)?;
                request.validate().map_err(errno::code)?;
                self.worker.permits(FI_SEND)
            }
            Operation::Receive(_) => {
                self.worker.permits(FI_RECV) || matches!(port.role, Role::SharedReceive(_))
            }
        };
        if !permitted {
            return Err(if port.bound.lock().enabled { -FI_EOPNOTSUPP } else { -FI_EOPBADSTATE });
        }
        if flags.bits() & FI_TRIGGER == 0 {
            return port.start(&operation).map_err(errno::code);
        }
        // An inject's buffer would be gone by the time that the trigger fires.
        require(!flags.contains(Flags::INJECT), FI_EBADFLAGS)?;
        // SAFETY: the caller's promise.
        unsafe { port.domain.triggers.defer(port, operation) }
    }
}

impl Port {
    /// Starts an operation now, looking its peer up first if its address is not known yet.
    pub fn start(&self, operation: &Operation) -> std::result::Result<(), Error> {
        let attempt = || match (operation, &self.role) {
            (Operation::Transmit(request), _) => self.worker.context.lock().submit(request),
            (Operation::Receive(wanted), Role::SharedReceive(members)) => {
                members.receive(self, wanted)
            }
            (
                &Operation::Receive(Wanted { source, ref buffers, tag, ignore, flags, context }),
                _,
            ) => self.worker.context.lock().receive(
                source,
                buffers.as_slice(),
                tag,
                ignore,
                flags,
                context,
            ),
        };
        let (Operation::Transmit(Request { to: peer, .. })
        | Operation::Receive(Wanted { source: peer, .. })) = operation;
        let mut result = attempt();
        if matches!(result, Err(Error::Peer(_)))
            && self.av().is_some_and(|av| av.find_successor(*peer))
        {
            result = attempt();
        }
        match result {
            Err(Error::Unresolved) => {}
            // MPI lets a rank finalize while a short message that it will not receive is on its way.
            Err(Error::Peer(Fault::Closed | Fault::Gone))
                if operation.flags().contains(Flags::SEND | Flags::SILENT) =>
            {
                self.worker.context.lock().drop_inject(operation.flags());
                return Ok(());
            }
            _ => return result,
        }
        self.av().ok_or(Error::UnknownAddress)?.resolve(*peer)?;
        // A scalable endpoint's directory answers from its own thread, so this wait is a round trip.
        let start = Instant::now();
        while start.elapsed() < DIRECTORY_PATIENCE {
            match attempt() {
                Err(Error::Unresolved) if self.worker.progress() => {}
                Err(Error::Unresolved) => std::thread::sleep(Duration::from_micros(50)),
                result => return result,
            }
        }
        self.worker.context.lock().watch_directory(*peer);
        Err(Error::Again)
    }

    /// Gives an error completion to an operation that never started.
    pub fn report_failure(&self, operation: &Operation, error: Error) {
        let reporter = self.reporter();
        reporter.context.lock().reporter().finished(
            operation.context(),
            operation.flags(),
            Err(error),
        );
    }

    /// A caller that retries in a loop without reading its queue must not hold up its peer, which
    /// may be doing the same.
    #[cold]
    fn full(&self) -> std::ffi::c_int {
        self.domain.workers.pace(self.worker.progress());
        -FI_EAGAIN
    }
}
