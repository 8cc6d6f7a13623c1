//! The few functions that libfabric exports. All else goes through an object's ops tables.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::{env, ptr};

use anyhow::{Context, Result, ensure};
use libfabric_sys::*;

use super::Core;

type Text = *const c_char;
type GetInfo =
    unsafe extern "C" fn(u32, Text, Text, u64, *const fi_info, *mut *mut fi_info) -> c_int;

/// The oldest API with all that we use.
const API: u32 = version(1, 5);

/// A core that stays loaded until the process ends.
#[derive(Clone, Copy)]
pub struct Library {
    version: unsafe extern "C" fn() -> u32,
    strerror: unsafe extern "C" fn(c_int) -> Text,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    getinfo: GetInfo,
    pub(super) freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub(super) fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
}

impl Library {
    pub(super) fn load(file: &Path) -> Result<Self> {
        // SAFETY: libfabric's constructors are harmless, the types are those of its headers, and
        // it is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(file)?));
            Ok(Self {
                version: *library.get(b"fi_version")?,
                strerror: *library.get(b"fi_strerror")?,
                dupinfo: *library.get(b"fi_dupinfo")?,
                getinfo: *library.get(b"fi_getinfo")?,
                freeinfo: *library.get(b"fi_freeinfo")?,
                fabric: *library.get(b"fi_fabric")?,
            })
        }
    }

    /// Loads `core` with the variables that a job would have.
    ///
    /// # Safety
    /// No other thread is running, since this changes the environment.
    pub unsafe fn with_plugin(core: &Core, plugin: &Path) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            env::set_var("FI_PROVIDER_PATH", core.provider_path(plugin));
            env::set_var("FI_PROVIDER", "rsmlx");
        }
        Self::load(&core.file).context("cannot load libfabric")
    }

    pub fn version(&self) -> u32 {
        // SAFETY: the function has no preconditions.
        unsafe { (self.version)() }
    }

    /// What rsmlx offers for messages. The caller frees it.
    pub(super) fn offer(&self) -> Result<*mut fi_info> {
        let mut offer = ptr::null_mut();
        // SAFETY: the hints are the core's own, with every attribute struct allocated.
        let code = unsafe {
            let hints = (self.dupinfo)(ptr::null());
            ensure!(!hints.is_null(), "out of memory");
            (*hints).caps = FI_MSG;
            (*(*hints).ep_attr).type_ = FI_EP_RDM;
            (*(*hints).domain_attr).threading = FI_THREAD_DOMAIN;
            let code = (self.getinfo)(API, ptr::null(), ptr::null(), 0, hints, &raw mut offer);
            (self.freeinfo)(hints);
            code
        };
        ensure!(
            code != -FI_ENODATA,
            "libfabric does not list rsmlx; run this again with FI_LOG_LEVEL=warn to see why it \
             did not load the plugin"
        );
        self.check("fi_getinfo", code as isize).map(|()| offer)
    }

    pub(super) fn check(&self, call: &str, code: isize) -> Result<()> {
        // SAFETY: the function returns a static string for any number.
        let text = || unsafe { CStr::from_ptr((self.strerror)(-code as c_int)) }.to_string_lossy();
        ensure!(code >= 0, "{call} failed: {}", text());
        Ok(())
    }
}
