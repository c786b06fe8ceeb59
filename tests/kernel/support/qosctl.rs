//! Running the product inside a namespace.

use super::{Namespace, Outcome};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

pub const QOSCTL: &str = env!("CARGO_BIN_EXE_qosctl");

/// The text of `examples/<name>.yaml`.
pub fn example(name: &str) -> String {
    let path = format!("{}/examples/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path}: {error}"))
}

impl Namespace {
    /// Runs qosctl with these arguments, split at white space.
    pub fn qosctl(&self, arguments: &str) -> Outcome {
        Outcome::of(self.command(QOSCTL).args(arguments.split_whitespace()), "")
    }

    /// As `qosctl`, with a file that holds `policy` as the last argument.
    pub fn qosctl_with(&self, arguments: &str, policy: &str) -> Outcome {
        let path = self.write("policy.yaml", policy);
        self.qosctl(&format!("{arguments} {path}"))
    }

    /// Writes the two files that examples/isp/isp.yaml names.
    pub fn make_subscribers(&self, count: usize) {
        let mut script = self.command(concat!(env!("CARGO_MANIFEST_DIR"), "/lab/make-subscribers"));
        Outcome::of(script.arg(count.to_string()).current_dir(self.path("")), "").success();
    }

    /// Applies a policy, which must succeed.
    #[track_caller]
    pub fn apply(&self, policy: &str) -> Outcome {
        self.qosctl_with("apply", policy).expect_code(0)
    }

    /// Runs qosctl as `nobody`, with `input` on standard input.
    pub fn qosctl_unprivileged(&self, arguments: &str, input: &str) -> Outcome {
        const NOBODY: u32 = 65534;
        // The checkout may lie under a home directory that nobody else can enter.
        let copy = self.path("qosctl");
        fs::copy(QOSCTL, &copy).unwrap();
        fs::set_permissions(self.path(""), Permissions::from_mode(0o755)).unwrap();
        let mut command = self.command(copy);
        command.args(arguments.split_whitespace()).current_dir("/");
        // SAFETY: the closure only makes system calls. `Command::uid` would act before `setns`.
        unsafe {
            command.pre_exec(|| {
                nix::unistd::setgid(NOBODY.into())?;
                Ok(nix::unistd::setuid(NOBODY.into())?)
            })
        };
        Outcome::of(&mut command, input)
    }
}
