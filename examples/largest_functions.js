// Reads every Python file in the workspace, and returns a few lines about them.
const listing = await tools.find({ pattern: "*.py" });
const paths = listing.split("\n").filter((line) => line.endsWith(".py"));
const texts = await Promise.all(paths.map((path) => tools.read({ path })));

// A function ends before the next line that is indented no deeper than its `def`.
const FUNCTION = /^( *)(?:async )?def (\w+).*(?:\r?\n(?:\1[ )].*| *(?=\r?\n)))*/gm;
const functions = texts.flatMap((source, index) =>
  [...source.matchAll(FUNCTION)].map(([body, , name]) => ({
    name,
    path: paths[index],
    lines: body.trimEnd().split("\n").length,
  })),
);

const characters = texts.reduce((sum, source) => sum + source.length, 0);
text(`Read ${paths.length} files of ${characters} characters. The longest of ${functions.length} functions:`);
for (const { name, path, lines } of functions.sort((a, b) => b.lines - a.lines).slice(0, Number(inputs.top ?? 5))) {
  text(`${String(lines).padStart(5)} lines  ${name}  ${path}`);
}
