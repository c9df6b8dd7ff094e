// A question about an image.

import { load } from "mlx-driver";

const image = process.argv[2] ?? new URL("circle.png", import.meta.url);
const question = process.argv[3] ?? "What colour is the circle?";

await using model = await load("HuggingFaceTB/SmolVLM-256M-Instruct");
const { text } = await model.chat(question, { images: [image], temperature: 0, max_tokens: 40 });
console.log(text);
