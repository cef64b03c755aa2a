//! What `on-kill` commands have printed. Each dump is a text file, named `CONTAINER.TIME.txt`.

use std::{
    fs,
    io::{self, Read, Write},
    path::PathBuf,
};

use super::{clock, files, folder::Folder};

pub const MAX_BYTES: usize = 1024 * 1024;
/// For each container.
const KEPT: usize = 3;

impl Folder {
    /// The oldest goes only once the new one is whole.
    pub fn save_dump(&self, container: &str, text: &[u8]) -> io::Result<()> {
        self.create_dump_folder()?;
        let name = format!("{container}.{}.txt", clock::timestamp(clock::now()));
        files::replace(&self.dump_folder().join(name), 0o644, |file| file.write_all(text))?;
        self.dumps(Some(container))?.iter().rev().skip(KEPT).try_for_each(fs::remove_file)
    }

    /// Those of one container or of all, oldest first.
    pub fn dumps(&self, container: Option<&str>) -> io::Result<Vec<PathBuf>> {
        let entries = match fs::read_dir(self.dump_folder()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.0.is_dir() => {
                return Ok(Vec::new());
            }
            entries => entries?.flatten(),
        };
        let mut dumps = Vec::from_iter(entries.filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let (owner, time) = name.strip_suffix(".txt")?.split_once('.')?;
            // A link could lead to a file that only the reader may see, and a pipe would block it.
            let is_wanted =
                entry.file_type().ok()?.is_file() && container.is_none_or(|it| it == owner);
            is_wanted.then(|| (time.to_owned(), entry.path()))
        }));
        dumps.sort();
        Ok(dumps.into_iter().map(|(_, path)| path).collect())
    }
}

pub fn read(path: &std::path::Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(MAX_BYTES as u64).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
