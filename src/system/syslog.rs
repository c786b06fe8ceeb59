//! The system log.

use std::ffi::CString;

/// Whether systemd already sends standard error to the journal.
pub fn receives_stderr() -> bool {
    let ours = nix::sys::stat::fstat(std::io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    std::env::var("JOURNAL_STREAM").is_ok_and(|stream| ours == Ok(stream))
}

/// One entry for each line, at the level of the last `error` or `warning` that began one.
pub fn write(text: &str) {
    // SAFETY: the name is static, as openlog requires.
    unsafe { libc::openlog(c"qosctl".as_ptr(), libc::LOG_PID, libc::LOG_DAEMON) };
    let mut level = libc::LOG_NOTICE;
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        if line.starts_with("error") {
            level = libc::LOG_ERR;
        } else if line.starts_with("warning") {
            level = libc::LOG_WARNING;
        }
        let line = CString::new(line.replace('\0', "")).unwrap_or_default();
        // SAFETY: the format takes one string, which ends in NUL and outlives the call.
        unsafe { libc::syslog(level, c"%s".as_ptr(), line.as_ptr()) };
    }
}
