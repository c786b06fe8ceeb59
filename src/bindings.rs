//! What a policy's names meant on the machine that read it.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use nix::net::if_::{if_indextoname, if_nameindex, if_nametoindex};
use serde::{Deserialize, Serialize};

use crate::matching::Names;

const MOST_FILE_BYTES: u64 = 16 << 20;

/// A generation stores these, so that it means the same whatever the machine says later.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bindings {
    pub services: BTreeMap<String, u16>,
    pub users: BTreeMap<String, u32>,
    /// By alternative name.
    pub interfaces: BTreeMap<String, String>,
    /// Contents, by the path as the policy writes it.
    pub files: BTreeMap<String, Rc<str>>,
}

/// Asks this machine only for the names that are not bound yet, and binds them.
#[derive(Default)]
pub struct Resolver {
    bound: RefCell<Bindings>,
    services: OnceCell<String>,
    /// What a file's path is relative to.
    directory: PathBuf,
    /// Interfaces that fill a pattern whether they are present or not.
    expected: Vec<String>,
}

impl Resolver {
    /// For the policy at that path.
    pub fn new(bound: Bindings, policy: &str, expected: &[String]) -> Self {
        Self {
            bound: bound.into(),
            expected: expected.into(),
            directory: Path::new(policy).parent().unwrap_or(Path::new("")).into(),
            ..Self::default()
        }
    }

    pub fn finish(self) -> Bindings {
        self.bound.into_inner()
    }
}

/// Where the cgroup v2 hierarchy is mounted.
pub fn cgroup_root() -> Option<PathBuf> {
    let mounts = std::fs::read_to_string("/proc/self/mounts").ok()?;
    mounts.lines().find_map(|line| Some(line.split_once(' ')?.1.split_once(" cgroup2 ")?.0.into()))
}

fn bind<T: Clone>(bound: &mut BTreeMap<String, T>, name: &str, look_up: impl FnOnce() -> Option<T>) -> Option<T> {
    bound.get(name).cloned().or_else(|| look_up().inspect(|value| bound.extend([(name.into(), value.clone())])))
}

impl Names for Resolver {
    fn file(&self, path: &str) -> Result<Rc<str>, String> {
        if let Some(text) = self.bound.borrow().files.get(path) {
            return Ok(text.clone());
        }
        let place = self.directory.join(path);
        let text = match std::fs::metadata(&place) {
            // A FIFO would hang a hook.
            Ok(file) if !file.is_file() || file.len() > MOST_FILE_BYTES => {
                Err("it is no plain file of up to 16 MiB".into())
            }
            _ => std::fs::read(&place)
                .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
                .map_err(|error| error.to_string()),
        };
        let text = text.map_err(|cause| format!("cannot read {}: {cause}", place.display()))?;
        Ok(self
            .bound
            .borrow_mut()
            .files
            .entry(path.into())
            .or_insert(text.trim_start_matches('\u{feff}').into())
            .clone())
    }

    /// Not bound: a deployment stores its own interfaces.
    fn interfaces(&self) -> Vec<String> {
        let all = if_nameindex();
        let present = all.iter().flatten().filter_map(|interface| Some(interface.name().to_str().ok()?.into()));
        present.chain(self.expected.clone()).collect()
    }

    /// Not bound: a service gets a new one each time that it starts.
    fn cgroup(&self, path: &str) -> Option<u64> {
        Some(std::fs::metadata(cgroup_root()?.join(path)).ok().filter(|found| found.is_dir())?.ino())
    }

    fn interface_behind(&self, name: &str) -> Option<String> {
        bind(&mut self.bound.borrow_mut().interfaces, name, || {
            let own = if_indextoname(if_nametoindex(name).ok()?).ok()?.into_string().ok()?;
            (own != name).then_some(own)
        })
    }

    fn service_port(&self, name: &str) -> Option<u16> {
        bind(&mut self.bound.borrow_mut().services, name, || {
            let services = self.services.get_or_init(|| std::fs::read_to_string("/etc/services").unwrap_or_default());
            let entries = services.lines().map(|line| line.split('#').next().unwrap_or_default().split_whitespace());
            entries
                .filter(|words| words.clone().any(|word| word == name))
                .find_map(|mut words| words.nth(1)?.split('/').next()?.parse().ok())
        })
    }

    fn user_id(&self, name: &str) -> Option<u32> {
        bind(&mut self.bound.borrow_mut().users, name, || look_up_user(name))
    }
}

#[cfg(not(target_feature = "crt-static"))]
fn look_up_user(name: &str) -> Option<u32> {
    Some(nix::unistd::User::from_name(name).ok()??.uid.as_raw())
}

/// A static C library cannot safely load the machine's name services, which know LDAP's and systemd's users.
#[cfg(target_feature = "crt-static")]
fn look_up_user(name: &str) -> Option<u32> {
    let answer = std::process::Command::new("id").args(["-u", "--", name]).output().ok()?;
    String::from_utf8_lossy(&answer.stdout).trim().parse().ok()
}
