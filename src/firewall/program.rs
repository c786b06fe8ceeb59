//! Runs a firewall program, never through a shell.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::error::{During, Error, Result};

/// Hooks and cron jobs often run with no PATH, or one that has only users' programs.
const SYSTEM_DIRECTORIES: [(&str, &str); 3] =
    [("/usr/local/bin", "/usr/local/sbin"), ("/usr/bin", "/usr/sbin"), ("/bin", "/sbin")];

/// Searches PATH, then the `sbin` beside each standard `bin` in it.
pub fn find(name: &str) -> Option<PathBuf> {
    let path: Vec<PathBuf> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or("/usr/bin:/bin".into()))
        .filter(|directory| directory.is_absolute())
        .collect();
    let beside = SYSTEM_DIRECTORIES
        .iter()
        .filter(|(bin, _)| path.iter().any(|directory| directory.as_os_str() == *bin))
        .map(|(_, sbin)| PathBuf::from(sbin));
    path.iter().cloned().chain(beside).map(|directory| directory.join(name)).find(|file| file.is_file())
}

/// Returns the program's standard output.
pub fn run(name: &str, arguments: &[&str], input: &str) -> Result<String> {
    let program = find(name).ok_or_else(|| Error::new(format!("`{name}` is not installed")))?;
    // From a file, the program gets its whole input even if qosctl is killed meanwhile. In a group
    // of its own, it is spared a Ctrl-C, which qosctl answers with a rollback.
    let output = in_memory(input).and_then(|input| {
        Command::new(program).args(arguments).env("LC_ALL", "C").stdin(input).process_group(0).output()
    });
    let output = output.during(|| format!("run {name}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        let said: Vec<&str> = said.lines().map(str::trim).filter(|line| !line.is_empty()).take(4).collect();
        return Err(Error::new(format!("{name} failed ({}): {}", output.status, said.join("; "))));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn in_memory(text: &str) -> std::io::Result<File> {
    let mut file = File::from(memfd_create("qosctl", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(text.as_bytes())?;
    file.rewind()?;
    Ok(file)
}
