use clap::CommandFactory;

use super::{Cli, Exit, manual, output};
use crate::error::Result;

/// Print the man page, a shell's completions or the policy's JSON Schema
///
/// It takes `man`, `completions SHELL` or `schema`.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    file: File,
}

#[derive(clap::Subcommand)]
enum File {
    /// qosctl(8)
    Man,
    /// Tab completion for a shell
    Completions { shell: clap_complete::Shell },
    /// A JSON Schema of the policy, for editors
    Schema,
}

pub fn run(args: &Args) -> Result<Exit> {
    output::print(&match args.file {
        File::Man => manual::page(Cli::command()),
        File::Completions { shell } => completions(shell),
        File::Schema => crate::report::json(&crate::policy::schema()),
    })?;
    Ok(Exit::Done)
}

fn completions(shell: clap_complete::Shell) -> String {
    // The generators would offer hidden commands too.
    let all = Cli::command();
    let mut shown = clap::Command::new("qosctl")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments())
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut shown, "qosctl", &mut script);
    String::from_utf8_lossy(&script).into()
}
