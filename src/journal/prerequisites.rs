//! The ipsets and cgroups that a saved firewall may name, for a unit that makes them at boot before that loads.

use super::Journal;
use crate::error::{During, ErrorKind, Result};

/// A firewall may have been saved long ago, so those of earlier policies stay.
const MOST: usize = 200;

impl Journal {
    /// Adds lines to `file`, and writes only if one is new.
    pub fn remember_for_boot(&self, file: &str, commands: &[String]) -> Result<()> {
        let old = String::from_utf8_lossy(&self.records.read(file).ok().flatten().unwrap_or_default()).into_owned();
        let new = commands.iter().map(String::as_str).filter(|command| !old.lines().any(|line| line == *command));
        let lines = Vec::from_iter(old.lines().chain(new));
        if lines.len() == old.lines().count() {
            return Ok(());
        }
        let text = lines[lines.len().saturating_sub(MOST)..].join("\n") + "\n";
        let path = self.records.path.join(file);
        self.records.write(file, text.as_bytes(), true).during(ErrorKind::Io, || format!("write {}", path.display()))
    }
}
