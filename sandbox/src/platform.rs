//! For systems that have no sandbox. On Linux, the folder `linux` takes this file's place.

use std::{env, io, path::Path};

use crate::{Effects, Error, Finished, Program, Route, Rules, copy::ScratchCopy, folder::Folder};

pub struct Keeper;

pub fn run(
    rules: &Rules,
    program: &dyn Fn(&Path) -> io::Result<Program>,
) -> Result<Finished, Error> {
    if !rules.is_unconfined {
        return Err(Error::Unavailable("there is one only for Linux on x86-64 and ARM".into()));
    }
    let folder = Folder::create(&env::temp_dir())?;
    let mut program = program(&folder.outbox())?;
    let copy = ScratchCopy::create(&folder, rules, &mut program)?;
    let mut command = program.to_command()?.ok_or(io::Error::other("there is no command"))?;
    let status = command.current_dir(copy.working_folder()).status()?.code().unwrap_or(1);
    let (route, effects) = (Route::Unconfined, Effects::default());
    Ok(Finished { route, status, interruption: None, effects, _keeper: Keeper, folder })
}
