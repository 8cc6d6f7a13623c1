//! What an Open MPI was built with, and what its parameter files set, as `ompi_info` reports it.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::output;

#[derive(Debug, Default)]
pub struct OmpiInfo {
    /// As `framework/name`. Empty if `ompi_info` could not be run.
    components: Vec<String>,
    pub from_files: Vec<Parameter>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Parameter {
    pub name: String,
    pub value: String,
    pub file: PathBuf,
    /// It is in the administrator's override file, which outranks the environment.
    pub forced: bool,
}

impl OmpiInfo {
    pub fn ask(bin: &Path) -> Self {
        let mut ompi_info = Command::new(bin.join("ompi_info"));
        Self::parse(&output(ompi_info.args(["--all", "--internal", "--parsable"])))
    }

    fn parse(report: &str) -> Self {
        let mut info = Self::default();
        let (mut value, mut override_file) = ("", "");
        for line in report.lines() {
            match line.splitn(7, ':').collect::<Vec<_>>()[..] {
                ["mca", framework, name, "version", "\"component", _] => {
                    info.components.push(format!("{framework}/{name}"));
                }
                ["mca", _, _, "param", name, "value", text] => {
                    // A value with a colon in it is quoted.
                    let quoted = text.strip_prefix('"').and_then(|text| text.strip_suffix('"'));
                    value = quoted.filter(|text| text.contains(':')).unwrap_or(text);
                    if name == "mca_base_override_param_file" {
                        override_file = value;
                    }
                }
                ["mca", _, _, "param", name, "source", source] => {
                    let place = source.strip_prefix("file (").and_then(|it| it.rsplit_once(':'));
                    info.from_files.extend(place.map(|(file, _line)| Parameter {
                        name: name.into(),
                        value: value.into(),
                        file: file.into(),
                        forced: file == override_file,
                    }));
                }
                _ => {}
            }
        }
        info
    }

    /// Whether a component such as `mtl/ofi` is known to be absent.
    pub fn lacks(&self, component: &str) -> bool {
        !self.components.is_empty() && !self.components.iter().any(|it| it == component)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn components_and_the_parameters_of_files_are_read() {
        let info = OmpiInfo::parse(
            "mca:btl:ofi:version:\"component:4.1.4\"\n\
             mca:mca:base:param:mca_base_override_param_file:value:/etc/force.conf\n\
             mca:mca:base:param:mca_base_override_param_file:source:default\n\
             mca:pml:base:param:pml:value:ob1\n\
             mca:pml:base:param:pml:source:file (/etc/force.conf:1)\n\
             mca:mca:base:param:list:value:\"A=/x:/y\"\n\
             mca:mca:base:param:list:source:file (/home/a:b/params.conf:12)\n",
        );
        assert!(info.lacks("mtl/ofi") && !info.lacks("btl/ofi"));
        let found: Vec<_> =
            info.from_files.iter().map(|it| (&*it.value, it.file.to_str(), it.forced)).collect();
        let list = ("A=/x:/y", Some("/home/a:b/params.conf"), false);
        assert_eq!(found, [("ob1", Some("/etc/force.conf"), true), list]);
        assert!(!OmpiInfo::parse("").lacks("mtl/ofi"), "no report is no evidence");
    }
}
