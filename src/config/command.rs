//! A command as a flag or an annotation gives it.

use super::error::ConfigError;

/// The result is not empty. No shell reads it, so it is a list, as in a Dockerfile's exec form.
pub fn parse(json: &str) -> Result<Vec<String>, ConfigError> {
    let is_runnable = |words: &Vec<String>| {
        words.first().is_some_and(|program| !program.is_empty())
            && !words.iter().any(|word| word.contains('\0'))
    };
    let expected =
        ConfigError::Expected(r#"a JSON array of strings, such as ["jcmd", "1", "Thread.print"]"#);
    serde_json::from_str(json).ok().filter(is_runnable).ok_or(expected)
}
