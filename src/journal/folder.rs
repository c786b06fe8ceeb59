//! A directory of records. Root writes here, so no symbolic link is followed and no pipe is opened.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, openat, renameat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

const PARTIAL: &str = "partial";

#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
}

impl Folder {
    fn open(&self) -> io::Result<File> {
        let opened = File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(&self.path);
        opened.map_err(|error| if self.path.is_symlink() { not_followed() } else { error })
    }

    /// Readable by all, whatever the umask, since `status` needs no root.
    fn make(&self) -> io::Result<File> {
        let missing: Vec<&Path> =
            self.path.ancestors().take_while(|path| fs::symlink_metadata(path).is_err()).collect();
        for directory in missing.into_iter().rev() {
            fs::create_dir_all(directory)?;
            fs::set_permissions(directory, Permissions::from_mode(0o755))?;
        }
        self.open()
    }

    fn file(directory: &File, name: &str, flags: OFlag) -> io::Result<File> {
        let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
        match openat(directory, name, flags, Mode::S_IRUSR | Mode::S_IWUSR).map(File::from) {
            Err(nix::Error::ELOOP) => Err(not_followed()),
            Ok(file) if !file.metadata()?.is_file() => Err(io::Error::other("it is not a plain file")),
            opened => Ok(opened?),
        }
    }

    pub fn names(&self) -> Vec<String> {
        let entries = self.open().and_then(|_| fs::read_dir(&self.path)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        !self.path.is_symlink() && fs::symlink_metadata(self.path.join(name)).is_ok()
    }

    pub fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        match self.open().and_then(|directory| Self::file(&directory, name, OFlag::O_RDONLY)?.read_to_end(&mut bytes)) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
            read => read.map(|_| Some(bytes)),
        }
    }

    /// Whole or not at all; with `sync`, also after a power loss.
    pub fn write(&self, name: &str, bytes: &[u8], sync: bool) -> io::Result<()> {
        // Other namespaces may be writing other records here.
        let (directory, partial) = (self.make()?, format!("{name}.{PARTIAL}"));
        let _ = self.remove(&partial);
        let write = || {
            let mut file = Self::file(&directory, &partial, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
            file.set_permissions(Permissions::from_mode(0o644))?;
            file.write_all(bytes)?;
            sync.then(|| file.sync_data()).transpose()?;
            self.rename(&partial, name)
        };
        write().inspect_err(|_| drop(self.remove(&partial)))
    }

    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let directory = self.open()?;
        Ok(renameat(&directory, from, &directory, to)?)
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        Ok(unlinkat(self.open()?, name, UnlinkatFlags::NoRemoveDir)?)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.open()?.sync_all()
    }

    /// Only its owner can open it, and so hold it. Others must not be able to replace it either.
    pub fn lock_file(&self, name: &str) -> io::Result<File> {
        let directory = self.make()?;
        if directory.metadata()?.permissions().mode() & 0o777 != 0o755 {
            let _ = directory.set_permissions(Permissions::from_mode(0o755));
        }
        Self::file(&directory, name, OFlag::O_WRONLY | OFlag::O_CREAT)
    }
}

fn not_followed() -> io::Error {
    io::Error::other("a symbolic link is in the way, and qosctl follows none there")
}
