//! The settings as libfabric parameters, so that `fi_info -e` lists them and `libfabric.conf`
//! can set them. All are strings to the core, whose own parsing takes nonsense for 0.

use std::ffi::c_int;
use std::sync::LazyLock;

use libfabric_sys::FI_EINVAL;
use settings::Settings;

use crate::PROVIDER;

pub fn define() {
    for setting in settings::ALL {
        PROVIDER.define(setting.name, &setting.help());
    }
}

/// The settings, read on first use, or `-FI_EINVAL`. A bad value is logged once.
pub fn settings() -> Result<&'static Settings, c_int> {
    static SETTINGS: LazyLock<Option<Settings>> = LazyLock::new(|| {
        let name = |variable: &str| variable.trim_start_matches(settings::PREFIX).to_lowercase();
        let settings = Settings::read(|variable| PROVIDER.parameter(&name(variable)));
        settings.inspect_err(|error| log::error!("{error}")).ok()
    });
    SETTINGS.as_ref().ok_or(-FI_EINVAL)
}
