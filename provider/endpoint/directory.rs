//! The directory of a scalable endpoint.
//!
//! One address cannot hold all of the endpoint's contexts, so its address is that of a further
//! context, asleep on a thread of its own, that tells peers where a receive context is.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use engine::{Config, Regions};
use libfabric_sys::FI_WAIT_NONE;
use platform::Threading;
use transport::{Address, Identity};

use crate::domain::Domain;
use crate::errno::os_code;
use crate::handle::Result;
use crate::wait::{WaitObject, Waitable};
use crate::worker::{Worker, open_transports};

struct Directory {
    worker: Arc<Worker>,
    wait_object: Arc<WaitObject>,
    stop: AtomicBool,
}

impl Waitable for Directory {
    fn wait_object(&self) -> &Arc<WaitObject> {
        &self.wait_object
    }

    fn arm(&self) -> Duration {
        self.worker.arm(&self.wait_object)
    }
}

/// It serves from the opening of its endpoint until it is dropped.
pub struct DirectoryThread(Arc<Directory>, Option<JoinHandle<()>>);

impl DirectoryThread {
    /// Also returns the address of the directory. `contexts` are those of the receive contexts.
    pub fn start(
        domain: &Domain,
        config: Config,
        who: Identity,
        contexts: Vec<Address>,
    ) -> Result<(Address, Self)> {
        // It shares nothing with the domain, whose locks may be off.
        let (threading, settings) = (Threading::SHARED, domain.settings);
        let (transports, regions) =
            (open_transports(who, settings)?, Arc::new(Regions::new(threading)));
        let worker = Worker::new(who, transports, config, regions, threading);
        worker.context.lock().serve_directory(contexts);
        let address = worker.context.lock().address();
        let directory = Arc::new(Directory {
            worker,
            wait_object: WaitObject::new(FI_WAIT_NONE)?,
            stop: AtomicBool::new(false),
        });
        let served = directory.clone();
        let thread = platform::thread::spawn("rsmlx-directory", move || {
            served.wait(-1, || {
                served.worker.progress();
                served.stop.load(SeqCst).then_some(())
            });
            served.worker.context.lock().close(Instant::now() + settings.close_timeout);
        });
        Ok((address, Self(directory, Some(thread.map_err(os_code)?))))
    }
}

impl Drop for DirectoryThread {
    fn drop(&mut self) {
        self.0.stop.store(true, SeqCst);
        self.0.wait_object.signal();
        // A panic there has been printed already, and changes nothing now.
        let _ = self.1.take().map(JoinHandle::join);
    }
}
