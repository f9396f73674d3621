// Count the files beneath this folder by type. The server's answer runs to megabytes, and five lines come back.
const tree = (await tools.mcp__files__directory_tree({path: "."})).json();
const names = entries => entries.flatMap(entry => (entry.children ? names(entry.children) : [entry.name]));
const byType = Object.entries(Object.groupBy(names(tree), name => /\.[^.]+$/.exec(name)?.[0] ?? "other"));
byType.sort(([, a], [, b]) => b.length - a.length);
return byType.slice(0, 5).map(([type, files]) => `${type} ${files.length}`).join("\n");
