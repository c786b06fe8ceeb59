//! Which network namespace this is, since interfaces in two of them can share a name.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

const SO_NETNS_COOKIE: libc::c_int = 71;
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
const ANONYMOUS: &str = "unnamed-";
pub const OWN: &str = "/proc/thread-self/ns/net";

pub fn identity(path: impl AsRef<Path>) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}

/// The boot's id and a number that no other namespace has during it.
pub fn instance() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    // Before Linux 5.14 there is only the inode, which a later namespace may reuse.
    format!("{}.{}", boot.trim(), cookie().or(identity(OWN).map(|(_, inode)| inode)).unwrap_or(0))
}

fn cookie() -> Option<u64> {
    let socket = UnixDatagram::unbound().ok()?;
    let (mut cookie, mut size) = (0u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: `cookie` is `size` bytes long, and both outlive the call.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, SO_NETNS_COOKIE, (&raw mut cookie).cast(), &mut size)
    };
    (status == 0).then_some(cookie)
}

/// A name that survives a reboot, for the namespaces that do: the machine's own and those of `ip netns`.
pub fn directory_name(instance: &str) -> String {
    if is_host() {
        return "host".into();
    }
    let named = fs::read_dir("/run/netns")
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| identity(entry.path()) == identity(OWN));
    named
        .map(|entry| format!("netns-{}", entry.file_name().display()))
        .min()
        .unwrap_or_else(|| format!("{ANONYMOUS}{instance}"))
}

/// Whether this is the namespace of the machine's, or a system container's, init. Anyone may
/// look at a process's /proc/PID/net, and each namespace's files there have inodes of their own.
fn is_host() -> bool {
    let is_first = identity("/proc/self/ns/pid").is_some_and(|(_, inode)| inode == FIRST_PID_NAMESPACE);
    let has_init = is_first
        || fs::read_to_string("/proc/1/comm").is_ok_and(|name| matches!(name.trim(), "systemd" | "init" | "procd"));
    has_init && identity("/proc/1/net/dev") == identity("/proc/thread-self/net/dev")
}

/// An unnamed namespace ends with its boot, and so do its records.
pub fn forget_earlier_boots(root: &Path, instance: &str) {
    let this_boot = format!("{ANONYMOUS}{}", instance.split('.').next().unwrap_or_default());
    for entry in fs::read_dir(root).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(|name| name.starts_with(ANONYMOUS) && !name.starts_with(&this_boot)) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
