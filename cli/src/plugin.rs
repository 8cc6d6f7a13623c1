//! Where this program and the plugin are. The plugin is found from the program's own place, so an
//! installed tree can move.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub fn this_program() -> Result<PathBuf> {
    env::current_exe().context("cannot tell where this program is")
}

pub fn find() -> Result<PathBuf> {
    let program = this_program()?;
    let folder = program.parent().unwrap_or(Path::new("/"));
    // `bin/rsmlx` is a link to `LIBDIR/rsmlx/rsmlx`, so any name for the library directory works.
    let installed = folder.with_file_name("libfabric").join("librsmlx-fi.so");
    let built = folder.join("librsmlx_fi.so");
    let Some(plugin) = [&built, &installed].into_iter().find(|file| file.is_file()) else {
        bail!("there is no plugin at {}: run `make install` again", installed.display());
    };
    ensure!(
        !plugin.as_os_str().as_encoded_bytes().contains(&b':'),
        "FI_PROVIDER_PATH cannot name {}: move rsmlx to a path with no colon in it",
        plugin.display()
    );
    Ok(plugin.clone())
}
