use clap::CommandFactory;

use super::{Cli, Exit, manual, output};
use crate::error::Result;

/// Print a file that ships with qosctl
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    file: File,
}

#[derive(clap::Subcommand)]
enum File {
    /// qosctl(8)
    Man,
}

pub fn run(args: &Args) -> Result<Exit> {
    output::print(&match args.file {
        File::Man => manual::page(Cli::command()),
    })?;
    Ok(Exit::Done)
}
