// An agent: the model calls a tool, reads the result and answers.

import { load, type Message } from "mlx-driver";
import { z } from "zod";

const CELSIUS = { Lima: 23, Oslo: 14, Cairo: 31 };
const Place = z.object({ city: z.enum(["Lima", "Oslo", "Cairo"]) });
const tools = [
  { name: "temperature", description: "The temperature in a city now", parameters: Place },
];

await using model = await load(process.argv[2] ?? "HuggingFaceTB/SmolLM2-360M-Instruct");
const history: Message[] = [{ role: "user", content: "What is the temperature in Oslo?" }];

for (let step = 0; step < 4; step++) {
  // A model this small has to be made to use its tool. A larger one can choose from the start.
  const tool_choice = step === 0 ? "required" : "auto";
  const reply = await model.chat(history, { tools, tool_choice, temperature: 0, max_tokens: 60 });
  history.push(reply.message);
  if (reply.tool_calls.length === 0) {
    console.log(reply.text);
    break;
  }
  for (const call of reply.tool_calls) {
    const { city } = Place.parse(call.arguments);
    const content = `It is ${CELSIUS[city]} degrees Celsius in ${city}.`;
    console.log(`${call.name}(${city}): ${content}`);
    history.push({ role: "tool", tool_call_id: call.id, content });
  }
}
