//! The folder behind an adapter's `ibdev_path`, with the files that describe its port.

use std::fs;
use std::path::{Path, PathBuf};

use crate::shared::{Gid, Port};

/// Where the fabric in this folder keeps an adapter's files.
pub fn adapter_folder(fabric: &Path, adapter: usize) -> PathBuf {
    fabric.join(format!("adapter{adapter}"))
}

pub struct Sysfs(PathBuf);

impl Sysfs {
    pub fn of(fabric: &Path, adapter: usize) -> Self {
        Self(adapter_folder(fabric, adapter))
    }

    fn write(&self, name: &str, text: &str) {
        let (path, unfinished) = (self.0.join(name), self.0.join("unfinished"));
        fs::create_dir_all(path.parent().expect("it is in the folder"))
            .and_then(|()| fs::write(&unfinished, format!("{text}\n")))
            .and_then(|()| fs::rename(&unfinished, &path))
            .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
    }

    pub fn describe(&self, port: &Port) {
        let profile = port.profile();
        self.write("board_id", "STAND-IN");
        self.write("device/numa_node", "0");
        self.write("ports/1/rate", profile.model().rate.0);
        self.write("ports/1/link_layer", if profile.is_roce() { "Ethernet" } else { "InfiniBand" });
        if let Some(class) = profile.model().traffic_class {
            self.set_traffic_class(Some(class));
        }
    }

    pub fn set_traffic_class(&self, class: Option<u8>) {
        let text = class.map(|class| format!("Global tclass={class}"));
        self.write("tc/1/traffic_class", &text.unwrap_or_default());
    }

    pub fn add_gid(&self, index: usize, gid: Gid, interface: &str) {
        let kind = if gid.roce_v2 { "RoCE v2" } else { "IB/RoCE v1" };
        self.write(&format!("ports/1/gid_attrs/types/{index}"), kind);
        self.write(&format!("ports/1/gid_attrs/ndevs/{index}"), interface);
    }

    pub fn remove_gid(&self, index: usize) {
        for folder in ["types", "ndevs"] {
            let path = self.0.join(format!("ports/1/gid_attrs/{folder}/{index}"));
            fs::remove_file(path).expect("a GID in use has its files");
        }
    }
}
