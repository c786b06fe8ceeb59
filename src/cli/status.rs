use super::{Exit, Globals, change, output, parse_interface};
use crate::error::{During, Result};
use crate::report::status::{self, TreeStatus};
use crate::system::System;

/// Show each class's counters; needs no root
#[derive(clap::Args)]
pub struct Args {
    /// Only this interface
    #[arg(value_name = "IFACE", value_parser = parse_interface)]
    name: Option<String>,
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

pub fn run(args: &Args, globals: &Globals) -> Result<Exit> {
    let name = args.name.as_ref().or(globals.interface.as_ref());
    let mut warnings = Vec::new();
    let latest = change::settled_journal(globals)?.latest(&mut warnings);
    warnings.iter().for_each(output::warn);
    let mut system = System::open()?;
    if let Some(name) = name {
        system.link(name)?;
    }

    let mut trees = Vec::new();
    let deployments =
        latest.deployments.iter().filter(|deployment| name.is_none_or(|name| deployment.interfaces.contains(name)));
    for tree in deployments.flat_map(|deployment| &deployment.trees) {
        let index = system.link(&tree.device).ok().map(|link| link.index);
        let counters = index
            .map(|index| system.socket.counters(index))
            .transpose()
            .during(|| format!("read the counters of `{}`", tree.device))?;
        trees.push(TreeStatus::new(tree, &counters.unwrap_or_default()));
    }
    output::print(&match args.format {
        Format::Text if trees.is_empty() => "qosctl shapes nothing here.\n".into(),
        Format::Text => status::text(&trees),
        Format::Json => status::json(&trees),
    })?;
    Ok(Exit::Done)
}
