//! Making a lab kernel lack a feature.

use super::wait_until;
use std::fs;
use std::path::Path;
use std::process::Command;

const CONFIGURATION: &str = "/run/modprobe.d/qosctl-tests.conf";

/// Unloads modules such as `cls_fw` and keeps them from loading, until dropped.
pub struct HiddenModules(());

impl HiddenModules {
    pub fn new(modules: &[&str]) -> Self {
        let in_lab = std::env::var_os("QOSCTL_LAB_KERNEL").is_some();
        assert!(in_lab, "modules are hidden only inside lab/vm");
        let refusals = modules.iter().map(|name| format!("install {name} false\n"));
        fs::create_dir_all(Path::new(CONFIGURATION).parent().unwrap()).unwrap();
        fs::write(CONFIGURATION, refusals.collect::<String>()).unwrap();
        let hidden = Self(());

        for module in modules {
            let state = format!("/sys/module/{module}/initstate");
            // Earlier tests' namespaces hold it until the kernel has cleaned them up.
            wait_until(&format!("{module} unloads"), || {
                // Modules that build on it go first, as sch_fq_pie does on sch_pie.
                let holders = fs::read_dir(format!("/sys/module/{module}/holders")).into_iter().flatten();
                let mut rmmod = Command::new("rmmod");
                rmmod.args(holders.map(|holder| holder.unwrap().file_name())).arg(module);
                !Path::new(&state).exists() || rmmod.output().unwrap().status.success()
            });
        }
        hidden
    }
}

impl Drop for HiddenModules {
    fn drop(&mut self) {
        let _ = fs::remove_file(CONFIGURATION);
    }
}
