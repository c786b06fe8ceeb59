//! The state directory: generations, the change in progress, and the change on trial.
//!
//! The kernel is the truth. These records only give names to its numbers and remember the past,
//! so no command fails for want of them, unless it promises a way back.

mod lock;
mod namespace;
mod records;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use lock::Lock;
pub use records::{Action, Deployment, Generation, Original, Pending, Trial};

use crate::error::{During, Error, Result};
use crate::model::names;

pub const KEPT_GENERATIONS: usize = 20;
/// Raise it with any change that an older release would misread, and migrate in `read`.
const VERSION: u32 = 1;
const PENDING: &str = "pending.json";
const TRIAL: &str = "trial.json";
const SWEPT: &str = "swept.json";
const STAGED: &str = "next-generation.json";

#[derive(Serialize, serde::Deserialize)]
struct Versioned<T> {
    version: u32,
    record: T,
}

/// The records of this process's network namespace.
pub struct Journal {
    pub root: PathBuf,
    directory: PathBuf,
    /// Tells this namespace, in this boot, from every other.
    pub instance: String,
}

impl Journal {
    /// Touches nothing.
    pub fn at(root: &Path) -> Self {
        let root = std::path::absolute(root).unwrap_or(root.into());
        let instance = namespace::instance();
        Self { directory: root.join(namespace::directory_name(&instance)), root, instance }
    }

    /// Oldest first.
    pub fn numbers(&self) -> Vec<u64> {
        let names = fs::read_dir(&self.directory)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok());
        let mut numbers: Vec<u64> =
            names.filter_map(|name| name.strip_prefix("generation-")?.strip_suffix(".json")?.parse().ok()).collect();
        numbers.sort();
        numbers
    }

    /// Generation 0 is the machine before qosctl.
    pub fn generation(&self, number: u64) -> Result<Generation> {
        if number == 0 {
            return Ok(Generation::default());
        }
        self.read(&generation_file(number))?.ok_or_else(|| {
            Error::new(format!("there is no generation {number}")).fix("`qosctl history` lists those that are kept")
        })
    }

    /// The newest generation that can be read; the damaged ones go to `warnings`.
    pub fn latest(&self, warnings: &mut Vec<Error>) -> Generation {
        self.numbers()
            .into_iter()
            .rev()
            .find_map(|number| self.generation(number).map_err(|error| warnings.push(error)).ok())
            .unwrap_or_default()
    }

    pub fn next_number(&self) -> u64 {
        self.numbers().last().map_or(1, |last| last.saturating_add(1))
    }

    /// Writes a generation aside, so that a full disk shows before the kernel is touched.
    pub fn stage(&self, generation: &Generation) -> Result<()> {
        self.write(STAGED, generation, true)
    }

    pub fn commit_staged(&self, number: u64) -> Result<()> {
        let file = self.directory.join(generation_file(number));
        fs::rename(self.directory.join(STAGED), &file)
            .and_then(|()| self.sync())
            .during(|| format!("write {}", file.display()))?;
        self.numbers().into_iter().rev().skip(KEPT_GENERATIONS).for_each(|old| self.discard(&generation_file(old)));
        namespace::forget_earlier_boots(&self.root, &self.instance);
        Ok(())
    }

    pub fn pending(&self) -> Result<Option<Pending>> {
        if self.is_void(PENDING) { Ok(None) } else { self.read(PENDING) }
    }

    /// Not synced: only a power loss could lose it, and that takes the half-made change too.
    pub fn set_pending(&self, pending: &Pending) -> Result<()> {
        self.discard(SWEPT);
        self.write(PENDING, pending, false)
    }

    pub fn end_pending(&self) {
        let _ = self.end(PENDING);
        self.discard(STAGED);
    }

    pub fn trial(&self) -> Result<Option<Trial>> {
        if self.is_void(TRIAL) { Ok(None) } else { self.read(TRIAL) }
    }

    pub fn set_trial(&self, trial: &Trial) -> Result<()> {
        self.write(TRIAL, trial, true)
            .and_then(|()| self.sync().during(|| format!("sync {}", self.directory.display())))
    }

    pub fn end_trial(&self) -> Result<()> {
        self.discard(SWEPT);
        self.end(TRIAL).and_then(|()| self.sync()).during(|| format!("remove {}", self.directory.join(TRIAL).display()))
    }

    /// Recorded interfaces that are known to have nothing in the kernel. Every change forgets them.
    pub fn swept(&self) -> BTreeSet<String> {
        self.read(SWEPT).ok().flatten().unwrap_or_default()
    }

    /// Only saves later hooks some work, so it may fail.
    pub fn set_swept(&self, interfaces: &BTreeSet<String>) {
        let _ = self.write(SWEPT, interfaces, false);
    }

    pub fn has_pending(&self) -> bool {
        self.directory.join(PENDING).exists() && !self.is_void(PENDING)
    }

    pub fn has_trial(&self) -> bool {
        self.directory.join(TRIAL).exists() && !self.is_void(TRIAL)
    }

    /// A record on a disk that has turned read-only would undo every later change too, so it is
    /// declared void in /run. After a restart, no record touches the kernel anyway.
    fn end(&self, name: &str) -> io::Result<()> {
        let file = self.directory.join(name);
        match fs::remove_file(&file) {
            Err(error) if file.exists() => fs::write(self.void_mark(name), "").or(Err(error)),
            removed => removed,
        }
    }

    fn is_void(&self, name: &str) -> bool {
        self.void_mark(name).exists()
    }

    fn void_mark(&self, name: &str) -> PathBuf {
        let record = format!("{} {}", self.instance, self.directory.join(name).display());
        Path::new(lock::DIRECTORY).join(format!("{:x}.void", names::hash(&record)))
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let file = self.directory.join(name);
        let bytes = match fs::read(&file) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(None);
            }
            bytes => bytes.during(|| format!("read {}", file.display()))?,
        };
        let cause = match serde_json::from_slice::<Versioned<T>>(&bytes) {
            Ok(Versioned { version: VERSION, record }) => return Ok(Some(record)),
            Ok(_) => String::new(),
            Err(error) => error.to_string(),
        };
        Err(match serde_json::from_slice::<Versioned<serde::de::IgnoredAny>>(&bytes) {
            Ok(Versioned { version, .. }) if version > VERSION => {
                Error::new(format!("{} has format {version}, and this qosctl reads up to {VERSION}", file.display()))
                    .fix("upgrade qosctl")
            }
            _ => Error::new(format!("{} is damaged: {cause}", file.display()))
                .fix("qosctl goes by the kernel without it; delete it to silence this"),
        })
    }

    /// Readable by all, whatever the umask, since `status` needs no root.
    fn write(&self, name: &str, record: &impl Serialize, sync: bool) -> Result<()> {
        let (file, partial) = (self.directory.join(name), self.directory.join("partial"));
        let write = || -> io::Result<()> {
            for directory in [&self.root, &self.directory].into_iter().filter(|directory| !directory.is_dir()) {
                fs::create_dir_all(directory)?;
                fs::set_permissions(directory, fs::Permissions::from_mode(0o755))?;
            }
            let mut out = File::create(&partial)?;
            out.set_permissions(fs::Permissions::from_mode(0o644))?;
            out.write_all(&serde_json::to_vec(&Versioned { version: VERSION, record })?)?;
            if sync {
                out.sync_data()?;
            }
            fs::rename(&partial, &file)?;
            if self.is_void(name) { fs::remove_file(self.void_mark(name)) } else { Ok(()) }
        };
        write().inspect_err(|_| self.discard("partial")).during(|| format!("write {}", file.display()))
    }

    fn sync(&self) -> io::Result<()> {
        File::open(&self.directory)?.sync_all()
    }

    fn discard(&self, name: &str) {
        let _ = fs::remove_file(self.directory.join(name));
    }
}

fn generation_file(number: u64) -> String {
    format!("generation-{number}.json")
}
