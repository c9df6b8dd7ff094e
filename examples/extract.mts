// Structured extraction: the reply is held to the schema, and comes back typed.

import { load } from "mlx-driver";
import { z } from "zod";

const note = "We would like a double room in Lisbon for 3 nights, with breakfast.";
const Booking = z.object({ city: z.string().max(40), nights: z.int().min(1).max(60) });

await using model = await load(process.argv[2] ?? "HuggingFaceTB/SmolLM2-135M-Instruct");
const { object } = await model.chat(`${note}\n\nGive the city and the nights as JSON.`, {
  schema: Booking,
  temperature: 0,
});
console.log(JSON.stringify(object));
