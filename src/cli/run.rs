use std::sync::atomic::Ordering;

use super::change::{self, Call};
use super::{Exit, Globals, load, output};
use crate::engine::{Intent, Machine, Options};
use crate::error::{Error, ErrorKind, Result};
use crate::follow::{self, News};
use crate::keep::Keeper;
use crate::system::{self, signals, supervisor};

const MILLISECONDS_BETWEEN_SIGNS_OF_LIFE: u64 = 1000;

/// Keep the policies in place, and their rates at what each line carries
///
/// It applies the configuration directory, and stays in the foreground until SIGTERM or SIGINT. It shapes
/// interfaces as they appear, follows their MTU, repairs drift, and adapts each applied policy that has `adapt`.
/// It never undoes a trial, a rollback or an apply, and never replaces someone else's root. SIGHUP does what
/// `reload` does. On exit the shaping stays, and a link that adapted returns to its `start`.
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: &Args, globals: &Globals) -> Result<Exit> {
    if globals.interface.is_some() {
        return Err(Error::new(ErrorKind::Usage, "`run` goes by the interface that each policy names")
            .fix("leave --interface out"));
    }
    let (stop, reload, engine) = (signals::stop_flag(), signals::reload_flag(), change::engine(globals)?);
    engine.machine.check_privilege()?;
    let journal = engine.journal.clone();
    let Some(_claim) = journal.claim("run")? else {
        return Err(
            Error::new(ErrorKind::Busy, "another `qosctl run` is at work here").fix("stop it, or send it SIGHUP")
        );
    };
    let mut keeper = Keeper::new(
        engine,
        Options { on_wait: None, patience: Some(change::PATIENCE), ..change::options() },
        &globals.config_dir,
    )?;
    load::configured_paths(globals).err().into_iter().for_each(output::warn);
    keeper.step(&tell);
    supervisor::tell("READY=1");

    std::thread::scope(|threads| {
        let follower = threads.spawn(|| follow::follow(&journal, &stop, &tell));
        let mut next_sign = 0;
        while !follower.is_finished() {
            if reload.swap(false, Ordering::SeqCst) {
                let call = Call { patience: Some(change::PATIENCE), ..Call::default() };
                let inputs = load::configured(globals);
                let exit = inputs.and_then(|inputs| call.make(Intent::Reload { inputs, confirm: None }, globals));
                if exit.inspect_err(output::error).ok() != Some(Exit::Done) {
                    output::note("The reload failed, and the running policies stay.\n");
                }
            }
            if system::now() >= next_sign {
                supervisor::tell("WATCHDOG=1");
                next_sign = system::now() + MILLISECONDS_BETWEEN_SIGNS_OF_LIFE;
            }
            keeper.step(&tell);
        }
        follower.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map(|()| Exit::Done)
    })
}

fn tell(news: News) {
    match news {
        News::Note(text) => output::note(&format!("{text}\n")),
        News::Warning(warning) => output::warn(warning),
        News::Events(events) => drop(Call::default().tell_all(events)),
    }
}
