//! Network namespaces that go away with their handle.

use super::socket::raise_loopback;
use super::{Background, Outcome, QOSCTL, has_ipv6};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::ffi::{CStr, CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, ptr, thread};
use tempfile::TempDir;

/// A host of its own: a network namespace, and a directory for its policies and qosctl's state.
pub struct Namespace {
    name: String,
    handle: File,
    directory: TempDir,
}

/// A name that no other namespace has, whichever tests run beside this one.
pub(super) fn unique_prefix() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let serial = NEXT.fetch_add(1, Ordering::Relaxed);
    format!("qt{}-{serial}-", std::process::id())
}

impl Namespace {
    /// A namespace with no device but `lo`.
    pub fn new(role: &str) -> Self {
        let name = unique_prefix() + role;
        let path = format!("/run/netns/{name}");
        fs::create_dir_all("/run/netns")
            .and_then(|()| File::create(&path))
            .expect("kernel tests need root; run them with lab/test");
        let path = CString::new(path).unwrap();
        thread::spawn(move || {
            unshare(CloneFlags::CLONE_NEWNET).expect("a new network namespace");
            mount(c"/proc/thread-self/ns/net", &path, c"none", libc::MS_BIND).unwrap();
            raise_loopback();
        })
        .join()
        .unwrap();

        let namespace = Self::adopt(name);
        if !has_ipv6() {
            return namespace;
        }
        namespace.sysctl("net/ipv6/conf/default/accept_dad", "0");
        // Multicast reports end at once, instead of straying into a test's counters.
        let report_interval = "net/ipv6/conf/default/mldv2_unsolicited_report_interval";
        namespace.sysctl(report_interval, "1");
        namespace.sysctl("net/ipv6/conf/default/router_solicitations", "0");
        namespace
    }

    /// The cheapest place to apply a policy: `wan0` is a veth whose peer `peer0` is here too.
    pub fn with_wan() -> Self {
        let namespace = Self::new("host");
        namespace.ip("link add wan0 type veth peer name peer0
             link set peer0 up
             link set wan0 up");
        namespace
    }

    /// Takes over a namespace that `ip netns add` made.
    pub(super) fn adopt(name: String) -> Self {
        Self { handle: File::open(format!("/run/netns/{name}")).unwrap(), directory: TempDir::new().unwrap(), name }
    }

    /// The name that `ip netns` and `ip link ... netns` know it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A path in this namespace's temporary directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Writes a file in the temporary directory and returns its path.
    pub fn write(&self, name: &str, text: &str) -> String {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path.into_os_string().into_string().unwrap()
    }

    /// Puts a shell script first on the path, under a program's name, and returns where it is.
    pub fn stand_in_for(&self, program: &str, script: &str) -> String {
        let path = self.write(&format!("bin/{program}"), &format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// Runs `work` on a thread inside the namespace. A socket made there stays there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| {
            let inside = scope.spawn(|| {
                setns(&self.handle, CloneFlags::CLONE_NEWNET).unwrap();
                work()
            });
            inside.join().unwrap()
        })
    }

    /// `key` is a path under /proc/sys.
    pub fn sysctl(&self, key: &str, value: &str) {
        self.enter(|| fs::write(format!("/proc/sys/{key}"), value)).unwrap_or_else(|error| panic!("{key}: {error}"));
    }

    /// A command that runs as under `ip netns exec`, which would cost one more process start.
    /// It has qosctl on its path, with this namespace's own state and configuration directories.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let binaries = Path::new(QOSCTL).parent().unwrap().display();
        let mut command = Command::new(program);
        command
            .env("PATH", format!("{}:{binaries}:{}", self.path("bin").display(), env::var("PATH").unwrap()))
            .env("QOSCTL_STATE_DIR", self.path("state"))
            .env("QOSCTL_CONFIG_DIR", self.path("config"))
            .env("NO_COLOR", "1");
        let handle = self.handle.try_clone().unwrap();
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(move || join_with_own_sysfs(&handle)) };
        command
    }

    /// Runs a command line, split at white space, and returns its output. It must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.try_run(line).success()
    }

    pub fn try_run(&self, line: &str) -> Outcome {
        Outcome::of(&mut self.command_line(line), "")
    }

    /// As `run`, with `input` on standard input.
    #[track_caller]
    pub fn feed(&self, line: &str, input: &str) -> String {
        Outcome::of(&mut self.command_line(line), input).success()
    }

    pub fn spawn(&self, line: &str) -> Background {
        Background::start(&mut self.command_line(line))
    }

    /// Runs a shell script that stops at its first failure.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        Outcome::of(self.command("sh").args(["-ec", script]), "").success()
    }

    /// Runs `ip` commands, one a line, in one process.
    #[track_caller]
    pub fn ip(&self, commands: &str) -> String {
        self.feed("ip -batch -", commands)
    }

    /// Runs `tc -d` commands, one a line, in one process.
    #[track_caller]
    pub fn tc(&self, commands: &str) -> String {
        self.feed("tc -d -batch -", commands)
    }

    pub fn command_line(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = self.command(words.next().expect("a program"));
        command.args(words);
        command
    }

    /// Processes that outlived the command that started them, such as a confirmation timer.
    fn residents(&self) -> impl Iterator<Item = Pid> {
        let identity = |file: fs::Metadata| (file.dev(), file.ino());
        let ours = identity(self.handle.metadata().unwrap());
        fs::read_dir("/proc").unwrap().filter_map(move |entry| {
            let entry = entry.ok()?;
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let theirs = identity(fs::metadata(entry.path().join("ns/net")).ok()?);
            (theirs == ours).then(|| Pid::from_raw(pid))
        })
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        for pid in self.residents() {
            let _ = kill(pid, Signal::SIGKILL);
        }
        let path = format!("/run/netns/{}", self.name);
        let _ = unmount(&CString::new(path.as_str()).unwrap());
        let _ = fs::remove_file(path);
    }
}

/// /sys/class/net shows the namespace of whoever mounted it.
fn join_with_own_sysfs(namespace: &File) -> io::Result<()> {
    setns(namespace, CloneFlags::CLONE_NEWNET)?;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(c"none", c"/", c"none", libc::MS_SLAVE | libc::MS_REC)?;
    unmount(c"/sys")?;
    mount(c"sysfs", c"/sys", c"sysfs", 0)
}

fn mount(source: &CStr, target: &CStr, kind: &CStr, flags: libc::c_ulong) -> io::Result<()> {
    let (source, target, kind) = (source.as_ptr(), target.as_ptr(), kind.as_ptr());
    // SAFETY: the strings end in NUL and outlive the call.
    nix::errno::Errno::result(unsafe { libc::mount(source, target, kind, flags, ptr::null()) })?;
    Ok(())
}

fn unmount(target: &CStr) -> io::Result<()> {
    // SAFETY: the string ends in NUL and outlives the call.
    nix::errno::Errno::result(unsafe { libc::umount2(target.as_ptr(), libc::MNT_DETACH) })?;
    Ok(())
}
