//! Why a command failed, for a program that asked for JSON.

use serde_json::json;

use super::annotations::Annotation;
use crate::error::{Error, ErrorKind};

#[derive(Default)]
pub struct Complaints {
    pub errors: Vec<Error>,
    /// Of the policies that have errors.
    pub diagnostics: Vec<Annotation>,
}

fn name(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Usage => "usage",
        ErrorKind::Refused => "refused",
        ErrorKind::Privilege => "privilege",
        ErrorKind::Missing => "missing",
        ErrorKind::Busy => "busy",
        ErrorKind::Kernel => "kernel",
        ErrorKind::Program => "program",
        ErrorKind::TimedOut => "timed_out",
        ErrorKind::TooLarge => "too_large",
        ErrorKind::Io => "io",
        ErrorKind::Damaged => "damaged",
    }
}

impl Complaints {
    /// On one line, so that it can end a stream of objects too. `None` if there are none.
    pub fn json(&self, exit_code: u8) -> Option<String> {
        let messages = Vec::from_iter(self.errors.iter().map(|error| error.message.as_str()));
        let error = json!({
            "kind": if self.diagnostics.is_empty() { name(self.errors.first()?.kind) } else { "policy" },
            "message": messages.join("\n"),
            "help": self.errors.iter().rev().find_map(|error| error.fix.as_ref()),
        });
        Some(format!(
            "{}\n",
            json!({ "ok": false, "exit_code": exit_code, "error": error, "diagnostics": self.diagnostics })
        ))
    }
}
