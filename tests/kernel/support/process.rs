//! Other programs: what they printed, and ending them with the test.

use super::Namespace;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::thread;

#[derive(Debug)]
pub struct Outcome {
    pub command: String,
    /// As a shell gives it: 128 plus the signal for a process that was killed.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command, input: &str) -> Self {
        let mut process = Background::start(command);
        let mut stdin = process.child.stdin.take().unwrap();
        thread::scope(|scope| {
            // A program may exit without reading all of it; its exit code tells the rest.
            scope.spawn(move || stdin.write_all(input.as_bytes()));
            process.finish()
        })
    }

    #[track_caller]
    pub fn expect_code(self, expected: i32) -> Self {
        let Self { command, code, stdout, stderr } = &self;
        assert_eq!(*code, expected, "exit code of {command}\n{stdout}{stderr}");
        self
    }

    /// The standard output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        self.expect_code(0).stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.success()).expect("JSON on standard output")
    }
}

/// A running process with piped streams, killed on drop.
pub struct Background {
    pub child: Child,
    command: String,
}

impl Background {
    pub fn start(command: &mut Command) -> Self {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
        let line = words.join(" ");
        let child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {line}: {error}"));
        Self { child, command: line }
    }

    /// For `unshare --pid --fork`: the start of a command in the machine that its child is the first process of.
    pub fn inside(&self, host: &Namespace) -> Command {
        let first = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.child.id())).unwrap();
        host.command_line(&format!("nsenter --all --target {first} env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin"))
    }

    pub fn stop(self, signal: Signal) -> Outcome {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
        self.finish()
    }

    /// Waits for the process to end by itself.
    pub fn finish(mut self) -> Outcome {
        drop(self.child.stdin.take());
        let (stdout, stderr) = (self.child.stdout.take(), self.child.stderr.take());
        let (stdout, stderr) = thread::scope(|scope| {
            let stderr = scope.spawn(|| read_all(stderr));
            (read_all(stdout), stderr.join().unwrap())
        });
        let status = self.child.wait().unwrap();
        Outcome {
            command: self.command.clone(),
            code: status.code().unwrap_or_else(|| 128 + status.signal().unwrap()),
            stdout,
            stderr,
        }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn read_all(stream: Option<impl Read>) -> String {
    let mut bytes = Vec::new();
    if let Some(mut stream) = stream {
        stream.read_to_end(&mut bytes).unwrap();
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
