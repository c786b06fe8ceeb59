use super::change::{self, Change};
use super::diff::Presentation;
use super::{Exit, Globals, load, output, parse_interface};
use crate::apply::{Request, Session, hook, trial};
use crate::config::{self, Lookup};
use crate::error::{Error, Result};
use crate::journal::Action;
use crate::source::Input;

/// Apply the policy in the configuration directory that names an interface
///
/// For the network's own scripts to run whenever an interface comes up. It reads *.yaml and *.yml,
/// and changes no other interface, except those that share a budget with IFACE and those that have
/// vanished, whose remains it removes. With no policy for IFACE it succeeds in silence. While a
/// change to IFACE awaits confirmation, that change is applied instead of the file, and its timer
/// runs on. Problems go to syslog as well as to standard error.
#[derive(clap::Args)]
pub struct Args {
    /// The interface that has come up or gone down
    #[arg(value_name = "IFACE", value_parser = parse_interface)]
    name: String,
    /// IFACE is going away: remove what the next `hook` would put back, and keep its history
    #[arg(long)]
    down: bool,
    /// Replace a root qdisc that someone else configured
    #[arg(long, conflicts_with = "down")]
    force: bool,
}

pub fn run(args: &Args, globals: &Globals) -> Result<Exit> {
    output::copy_notes_to_syslog();
    if globals.interface.is_some() {
        return Err(Error::new("`hook` goes by the interface that each policy names").fix("leave --interface out"));
    }
    let exit = respond(args, globals).unwrap_or_else(|error| {
        output::error(&error);
        Exit::Refused
    });
    if exit != Exit::Done {
        let event = if args.down { "clean up after" } else { "shape" };
        output::error(&Error::new(format!("the hook failed to {event} `{}`", args.name)));
    }
    Ok(exit)
}

fn respond(args: &Args, globals: &Globals) -> Result<Exit> {
    let Lookup { policies, warnings } = config::look_up(&globals.config_dir, &args.name)?;
    warnings.iter().for_each(output::warn);
    if policies.is_empty() && !hook::has_work(&globals.state_dir, &args.name)? {
        return Ok(Exit::Done);
    }
    change::with_session(globals, |session| {
        let exists = session.system.link(&args.name).is_ok();
        let time_left = session
            .trial()
            .filter(|trial| trial.scope.interfaces.contains(&args.name))
            .map(|trial| trial::seconds_left(&trial));
        if args.down || !exists {
            if !args.down && !policies.is_empty() {
                session.warnings.extend(session.system.link(&args.name).err());
            }
            // Shaping that no hook could bring back stays for as long as its device does.
            let comes_back = time_left.is_some() || matches!(&policies[..], [only] if only.is_valid());
            return sweep(session, &args.name, comes_back);
        }
        match choose(session, &args.name, policies, time_left) {
            inputs if inputs.is_empty() => sweep(session, &args.name, false),
            mut inputs => install(session, &mut inputs, args.force),
        }
    })
}

/// The files, unless they would undo what `--confirm` promises. Then it is what the history holds.
fn choose(session: &Session, name: &str, files: Vec<Input>, time_left: Option<u64>) -> Vec<Input> {
    let reason = match (time_left, &files[..]) {
        (Some(seconds), _) => Error::new(format!(
            "a change to `{name}` awaits confirmation for another {seconds} s, so the hook keeps to that change"
        ))
        .fix("run `qosctl confirm` to keep it, or `qosctl rollback` to undo it"),
        (None, [file]) if session.was_reverted(name, &file.source) => Error::new(format!(
            "{} was tried on `{name}` and not confirmed, so the hook keeps to what came before",
            file.source.path
        ))
        .fix("mend the file, or run `qosctl apply` on it"),
        _ => return files,
    };
    output::warn(&reason);
    session.latest.deployment(name).map(|deployment| deployment.input()).into_iter().collect()
}

fn install(session: &mut Session, inputs: &mut [Input], force: bool) -> Result<Exit> {
    if !inputs.iter().all(Input::is_valid) {
        load::report_all(inputs);
        return Ok(Exit::Refused);
    }
    if !load::expectations_hold(inputs) {
        return Ok(Exit::Findings);
    }
    let prepared = session.prepare(Request { inputs, skip_absent: true, ..Request::default() });
    load::report_all(inputs);
    let change = Change { action: Action::Hook, force, confirm: None, presentation: &Presentation::default() };
    let exit = prepared?.map_or(Ok(Exit::Refused), |prepared| change.make(session, &prepared))?;
    if exit == Exit::Done {
        session.note_swept(None);
    }
    Ok(exit)
}

/// Removes the remains of vanished devices and, if `vacate`, all that `name` has.
fn sweep(session: &mut Session, name: &str, vacate: bool) -> Result<Exit> {
    let vacated = (vacate || hook::is_bare(&mut session.system, name)?).then_some(name);
    let Some(prepared) = session.prepare_sweep(vacated)? else { return Ok(Exit::Refused) };
    let change = Change { action: Action::Clear, force: false, confirm: None, presentation: &Presentation::default() };
    let exit = if prepared.plan.steps.is_empty() { Exit::Done } else { change.make(session, &prepared)? };
    if exit == Exit::Done {
        session.note_swept(vacated);
    }
    Ok(exit)
}
